//! What all charts share: the SVG surface, the text styles and the colours.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::report::text::plain;

pub(super) type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub(super) const INK: RGBColor = RGBColor(0x1c, 0x24, 0x30);
pub(super) const QUIET: RGBColor = RGBColor(0x5f, 0x6b, 0x7a);
pub(super) const RULE: RGBColor = RGBColor(0xb4, 0xbd, 0xc8);
pub(super) const GRID: RGBColor = RGBColor(0xe9, 0xed, 0xf1);
pub(super) const REST: RGBColor = RGBColor(0xd3, 0xd9, 0xe0);

/// One chart as an `<svg>` element. Plotters escapes the text in it.
pub(super) fn svg(size: (u32, u32), draw: impl FnOnce(&Area) -> Result<()>) -> Result<String> {
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        draw(&area)?;
        area.present()?;
    }
    Ok(svg)
}

/// Text of `pixels` height, centred vertically on its position.
pub(super) fn font(pixels: f64, colour: RGBColor, align: HPos) -> TextStyle<'static> {
    // Plotters divides SVG font sizes by this.
    const PLOTTERS_SCALE: f64 = 1.24;
    ("sans-serif", pixels * PLOTTERS_SCALE)
        .into_font()
        .color(&colour)
        .pos(Pos::new(align, VPos::Center))
}

pub(super) fn bold(mut style: TextStyle<'static>) -> TextStyle<'static> {
    style.font = style.font.style(FontStyle::Bold);
    style
}

/// About how many characters of a `pixels` font fit into `width`.
pub(super) fn room(width: i32, pixels: f64) -> usize {
    (f64::from(width) / (pixels * 0.54)) as usize
}

/// `text`, cut to `characters`.
pub(super) fn fit(text: &str, characters: usize) -> String {
    let text = plain(text);
    if text.chars().count() <= characters {
        return text;
    }
    text.chars()
        .take(characters.saturating_sub(1))
        .chain(['…'])
        .collect()
}

/// A label for an axis of nanoseconds, in one unit along an axis that reaches `end`.
pub(super) fn tick(nanos: f64, end: f64) -> String {
    let (scale, unit) = match end {
        ..2e3 => (1.0, "ns"),
        ..2e6 => (1e3, "µs"),
        _ => (1e6, "ms"),
    };
    format!("{} {unit}", (nanos / scale * 1e3).round() / 1e3)
}

/// The colours of runs and paths, which stay apart for colour-blind readers.
pub(super) fn series_colour(index: usize) -> RGBColor {
    const COLOURS: [u32; 8] = [
        0xd55e00, 0x0072b2, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x6b4c9a, 0x444444,
    ];
    rgb(COLOURS[index % COLOURS.len()])
}

pub(super) const SENDING: RGBColor = rgb(0x2563b0);
pub(super) const BETWEEN: RGBColor = rgb(0x8a94a3);
pub(super) const RECEIVING: RGBColor = rgb(0x12876f);
pub(super) const WAITING: RGBColor = rgb(0xe8892b);

/// Blue for sending, green for receiving and orange for waiting, in shades that tell neighbours
/// apart. A stage's children share its colour.
pub(super) fn stage_colour(path: &[String], all: &[&[String]]) -> RGBColor {
    let base = match path {
        [] => return INK,
        [_, part, ..] if crate::report::WAITING_STAGES.contains(&part.as_str()) => return WAITING,
        [side, ..] if side == "send" => SENDING,
        [side, ..] if side == "receive" => RECEIVING,
        _ => BETWEEN,
    };
    let mut siblings = all
        .iter()
        .filter(|other| other.len() == 2 && other[0] == path[0]);
    let position = siblings.position(|other| path.starts_with(other));
    let paler = position.map_or(0.0, |position| [0.42, 0.12][position % 2]);
    let mix = |channel: u8| (f64::from(channel) * (1.0 - paler) + 255.0 * paler) as u8;
    RGBColor(mix(base.0), mix(base.1), mix(base.2))
}

/// White or dark, whichever reads better on `background`.
pub(super) fn text_on(background: RGBColor) -> RGBColor {
    let RGBColor(red, green, blue) = background;
    let brightness = 0.3 * f64::from(red) + 0.59 * f64::from(green) + 0.11 * f64::from(blue);
    if brightness > 135.0 { INK } else { WHITE }
}

const fn rgb(hex: u32) -> RGBColor {
    let [_, red, green, blue] = hex.to_be_bytes();
    RGBColor(red, green, blue)
}
