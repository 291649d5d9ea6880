//! The histograms and the percentile plot.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::canvas::{GRID, QUIET, RULE, font, svg, tick};
use crate::report::Distribution;

pub(super) type Curve<'a> = (RGBColor, &'a Distribution);

/// The share of each curve that its histogram shows. The tail would squeeze the peaks.
pub(super) const SHOWN: f64 = 0.98;

/// The curves' bins as they were saved, each scaled to its share of the samples.
pub(super) fn histogram(curves: &[Curve]) -> Result<String> {
    const BIN: u64 = Distribution::BIN;
    const NARROWEST: u64 = 12 * BIN;
    let low = curves
        .iter()
        .map(|(_, time)| time.quantile(0.001))
        .min()
        .unwrap_or(0);
    let low = (low - low % BIN).saturating_sub(2 * BIN);
    let high = curves
        .iter()
        .map(|(_, time)| time.quantile(SHOWN))
        .max()
        .unwrap_or(0);
    let high = (high - high % BIN + 3 * BIN).max(low + NARROWEST);

    let outlines: Vec<_> = curves
        .iter()
        .map(|(_, time)| outline(time, low..high))
        .collect();
    let peak = outlines
        .iter()
        .flatten()
        .map(|point| point.1)
        .fold(1e-9, f64::max);
    svg((260, 120), |area| {
        let mut chart = ChartBuilder::on(area)
            .margin_left(4)
            .margin_right(20)
            .x_label_area_size(22)
            .build_cartesian_2d(low as f64..high as f64, 0.0..peak * 1.05)?;
        chart
            .configure_mesh()
            .disable_mesh()
            .axis_style(RULE)
            .x_labels(4)
            .x_label_style(font(11.0, QUIET, HPos::Center))
            .x_label_formatter(&|&nanos| {
                if nanos > 0.0 {
                    tick(nanos, high as f64)
                } else {
                    "0".into()
                }
            })
            .draw()?;
        let opacity = if curves.len() == 1 { 1.0 } else { 0.5 };
        for ((colour, _), outline) in curves.iter().zip(outlines) {
            // Where many bins share a pixel, its tallest is all that can be seen.
            let mut pixels: Vec<_> = outline
                .iter()
                .map(|point| chart.backend_coord(point))
                .collect();
            pixels = pixels
                .chunk_by(|a, b| a.0 == b.0)
                .flat_map(|column| {
                    let tallest = column.iter().min_by_key(|pixel| pixel.1).copied();
                    [Some(column[0]), tallest, column.last().copied()]
                        .into_iter()
                        .flatten()
                })
                .collect();
            pixels.dedup();
            area.draw(&Polygon::new(pixels.clone(), colour.mix(opacity)))?;
            area.draw(&PathElement::new(pixels, colour.mix(opacity)))?;
        }
        Ok(())
    })
}

/// The staircase of the bins that lie in `range`.
fn outline(time: &Distribution, range: std::ops::Range<u64>) -> Vec<(f64, f64)> {
    let mut points = Vec::new();
    let mut reached = range.start;
    for &(edge, count) in time.bins.iter().filter(|bin| range.contains(&bin.0)) {
        if edge > reached || points.is_empty() {
            points.extend([(reached as f64, 0.0), (edge as f64, 0.0)]);
        }
        reached = edge + Distribution::BIN;
        let share = count as f64 / time.count as f64;
        points.extend([(edge as f64, share), (reached as f64, share)]);
    }
    points.push((reached as f64, 0.0));
    points
}

/// Time against percentile. Each step to the right is one more nine.
pub(super) fn percentiles(curves: &[Curve]) -> Result<String> {
    const STEPS_PER_NINE: f64 = 24.0;
    // With fewer samples beyond it, a percentile is chance.
    let nines = |time: &Distribution| (time.count as f64 / 2.0).log10().max(0.1);
    let widest = curves
        .iter()
        .map(|(_, time)| nines(time))
        .fold(2.0, f64::max);
    let low = curves
        .iter()
        .map(|(_, time)| time.min)
        .min()
        .unwrap_or(1)
        .max(1) as f64;
    let high = curves.iter().map(|(_, time)| time.max).max().unwrap_or(1) as f64;
    svg((672, 300), |area| {
        let mut chart = ChartBuilder::on(area)
            .margin(10)
            .x_label_area_size(22)
            .y_label_area_size(56)
            .build_cartesian_2d(
                0.0..widest,
                (low * 0.7..high.max(low * 10.0) * 1.3).log_scale(),
            )?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .axis_style(RULE)
            .label_style(font(12.0, QUIET, HPos::Center))
            .x_labels(widest as usize + 1)
            .x_label_formatter(&|&nines| percentile_name(nines))
            .y_label_formatter(&|&nanos| tick(nanos, nanos * 2.0))
            .draw()?;
        for (colour, time) in curves {
            let steps = (0..=(nines(time) * STEPS_PER_NINE) as u32)
                .map(|step| f64::from(step) / STEPS_PER_NINE);
            let line =
                steps.map(|nines| (nines, time.quantile(1.0 - 0.1f64.powf(nines)).max(1) as f64));
            chart.draw_series([PathElement::new(
                line.collect::<Vec<_>>(),
                colour.stroke_width(2),
            )])?;
        }
        Ok(())
    })
}

fn percentile_name(nines: f64) -> String {
    let decimals = (nines.ceil() as usize).saturating_sub(2);
    format!("{:.decimals$}%", 100.0 * (1.0 - 0.1f64.powf(nines)))
}
