//! The call-flow chart: the tree of stages, each with its place in time, its mean and its range.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::canvas::{GRID, INK, QUIET, REST, RULE, bold, fit, font, room, stage_colour, svg};
use crate::report::flow::Group;
use crate::report::text::grouped;

const WIDTH: i32 = 412;
const ROW: i32 = 21;
const INDENT: i32 = 15;
const BARS: std::ops::Range<i32> = 162..258;
const MEANS_END: i32 = 314;

pub(super) fn draw(group: &Group) -> Result<String> {
    let (steps, paths) = (group.flow(), group.stage_paths());
    let middle = |row: usize| ROW * (row as i32 + 1) + ROW / 2;
    svg(
        (WIDTH as u32, (ROW * (steps.len() as i32 + 1)) as u32),
        |area| {
            let heading = font(11.0, QUIET, HPos::Right);
            area.draw_text("mean, ns", &heading, (MEANS_END, ROW / 2 + 2))?;
            area.draw_text("range", &heading, (WIDTH - 1, ROW / 2 + 2))?;
            let timeline = area.margin(ROW, 0, BARS.start, WIDTH - BARS.end);
            let timeline = ChartBuilder::on(&timeline)
                .build_cartesian_2d(0.0..steps[0].mean.max(1.0), 0..1)?;
            let x = |nanos: f64| timeline.backend_coord(&(nanos.min(steps[0].mean), 0)).0;

            for (row, step) in steps.iter().enumerate() {
                let (y, indent) = (middle(row), INDENT * step.depth as i32);
                if step.depth <= 1 {
                    area.draw(&PathElement::new(
                        [(BARS.start, y - ROW / 2), (WIDTH, y - ROW / 2)],
                        GRID,
                    ))?;
                }
                // An arrow from the caller.
                if let Some(caller) = steps[..row]
                    .iter()
                    .rposition(|other| other.depth < step.depth)
                {
                    let (from, tip) = (indent - INDENT + 4, indent - 2);
                    area.draw(&PathElement::new(
                        [(from, middle(caller) + 8), (from, y), (tip - 2, y)],
                        RULE,
                    ))?;
                    area.draw(&Polygon::new(
                        [(tip - 4, y - 3), (tip, y), (tip - 4, y + 3)],
                        RULE,
                    ))?;
                }

                let is_rest = row > 0 && step.path.is_empty();
                let style = |align| match step.depth {
                    _ if is_rest => font(12.5, QUIET, align),
                    0 | 1 => bold(font(12.5, INK, align)),
                    2 => font(12.5, INK, align),
                    _ => font(12.0, QUIET, align),
                };
                let name = fit(step.name, room(BARS.start - indent + 8, 12.0));
                area.draw_text(&name, &style(HPos::Left), (indent + 1, y))?;
                area.draw_text(&grouped(step.mean), &style(HPos::Right), (MEANS_END, y))?;
                if let Some((low, high)) = step.range {
                    let range = format!("{}–{}", grouped(low), grouped(high));
                    let size = if range.chars().count() > 13 {
                        9.0
                    } else {
                        11.0
                    };
                    area.draw_text(&range, &font(size, QUIET, HPos::Right), (WIDTH - 1, y))?;
                }

                let colour = if is_rest {
                    REST
                } else {
                    stage_colour(step.path, &paths)
                };
                let half = if step.depth == 2 { 6 } else { 3 };
                let (from, to) = (x(step.start), x(step.start + step.mean));
                area.draw(&Rectangle::new(
                    [(from, y - half), (to.max(from + 1), y + half)],
                    colour.filled(),
                ))?;
            }
            Ok(())
        },
    )
}
