//! Received rate and loss against frame size, as SVG.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

use super::{Measured, Sweep};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const FONT: &str = "sans-serif";
const QUIET: RGBColor = RGBColor(0x66, 0x66, 0x66);
const GRID: RGBColor = RGBColor(0xe4, 0xe4, 0xe4);

/// Blue and orange, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 2] = [RGBColor(0x00, 0x72, 0xb2), RGBColor(0xd5, 0x5e, 0x00)];

struct Curve {
    label: String,
    colour: RGBColor,
    points: Vec<(f64, f64)>,
    measured: bool,
}

impl Sweep {
    /// The plot of the results so far.
    pub fn plot(&self) -> Result<String> {
        let sizes = self.rows().map(|(_, measured)| measured.frame_size.into());
        let (smallest, largest) = extent(sizes);
        let sizes = (smallest / 1.12, largest * 1.12);

        let mut rates = self.curves(|measured| measured.received_rate().max(1.0));
        let along = |step: u8| sizes.0 * (sizes.1 / sizes.0).powf(f64::from(step) / 8.0);
        rates.push(Curve {
            label: format!("limit of {} Gbit/s", self.gigabits),
            colour: QUIET,
            points: (0..=8).map(along).map(|x| (x, self.limit(x))).collect(),
            measured: false,
        });
        let losses = self.curves(Measured::loss_percent);
        let heights =
            |curves: &[Curve]| extent(curves.iter().flat_map(|c| &c.points).map(|point| point.1));

        let mut svg = String::new();
        {
            let page = SVGBackend::with_string(&mut svg, (820, 640)).into_drawing_area();
            page.fill(&WHITE)?;
            let title = format!("Flood {}", self.link);
            page.draw_text(&title, &(FONT, 22).into_font().color(&BLACK), (94, 14))?;
            if let Some(series) = self.series.first() {
                let path = format!("{}'s path: {}", series.name, series.path);
                page.draw_text(&path, &(FONT, 16).into_font().color(&QUIET), (94, 42))?;
            }
            let (upper, lower) = page.margin(62, 6, 10, 16).split_vertically(370);

            let (low, high) = heights(&rates);
            let marks = (0..10).flat_map(|power| [1.0, 2.0, 5.0].map(|m| m * 10f64.powi(power)));
            let shown = low / 1.5..high * 1.5;
            let marks = marks.filter(|mark| shown.contains(mark)).collect();
            let axis = shown.log_scale().with_key_points(marks);
            self.panel(&upper, sizes, axis, &rates, true)?;
            let axis = 0.0..(heights(&losses).1 * 1.15).clamp(1.0, 100.0);
            self.panel(&lower, sizes, axis, &losses, false)?;
            page.present()?;
        }
        Ok(svg)
    }

    fn curves(&self, figure: impl Fn(&Measured) -> f64) -> Vec<Curve> {
        let curves = self.series.iter().zip(COLOURS).map(|(series, colour)| {
            let results = series.results.iter();
            let mut points: Vec<(f64, f64)> =
                results.map(|m| (m.frame_size.into(), figure(m))).collect();
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
            Curve {
                label: series.label().to_owned(),
                colour,
                points,
                measured: true,
            }
        });
        curves.collect()
    }

    /// The measured sizes, less those whose labels would touch.
    fn size_marks(&self, (left, right): (f64, f64)) -> Vec<f64> {
        let mut marks: Vec<f64> = self.rows().map(|(_, m)| m.frame_size.into()).collect();
        marks.sort_by(f64::total_cmp);
        let least = (right / left).powf(1.0 / 16.0);
        marks.dedup_by(|next, kept| *next / *kept < least);
        marks
    }

    fn panel<Y>(
        &self,
        area: &Area<'_>,
        sizes: (f64, f64),
        y: Y,
        curves: &[Curve],
        is_rate: bool,
    ) -> Result<()>
    where
        Y: AsRangedCoord<Value = f64>,
        Y::CoordDescType: ValueFormatter<f64>,
    {
        let x = (sizes.0..sizes.1).log_scale();
        let mut chart = ChartBuilder::on(area)
            .margin_top(8)
            .x_label_area_size(if is_rate { 28 } else { 48 })
            .y_label_area_size(84)
            .build_cartesian_2d(x.with_key_points(self.size_marks(sizes)), y)?;
        let (x_title, y_title) = if is_rate {
            ("", "datagrams received a second")
        } else {
            ("Ethernet frame size, bytes", "loss")
        };
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .bold_line_style(GRID)
            .axis_style(QUIET)
            .label_style((FONT, 15))
            .axis_desc_style((FONT, 16))
            .x_desc(x_title)
            .y_desc(y_title)
            .y_labels(6)
            .x_label_formatter(&|size| format!("{size:.0}"))
            .y_label_formatter(&|&value| match value {
                _ if !is_rate => format!("{value:.1}%"),
                1e6.. => format!("{:.0} M", value / 1e6),
                1e3.. => format!("{:.0} k", value / 1e3),
                _ => format!("{value:.0}"),
            })
            .draw()?;
        for curve in curves.iter().rev() {
            let line = curve
                .colour
                .stroke_width(if curve.measured { 2 } else { 1 });
            chart
                .draw_series([PathElement::new(curve.points.clone(), line)])?
                .label(&curve.label)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], line));
            let dots = curve.points.iter().filter(|_| curve.measured);
            chart.draw_series(dots.map(|&point| Circle::new(point, 4, curve.colour.filled())))?;
        }
        if is_rate {
            chart
                .configure_series_labels()
                .position(SeriesLabelPosition::UpperRight)
                .label_font((FONT, 16))
                .background_style(WHITE.mix(0.85))
                .draw()?;
        }
        Ok(())
    }
}

fn extent(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let alone = values.map(|value| (value, value));
    let whole = alone.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    whole.unwrap_or((64.0, 64.0))
}
