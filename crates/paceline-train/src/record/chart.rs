//! Draws curves as inline SVG. Their colours come from the page's style sheet.

use paceline_schedule::svg::{self, escape};

use super::curve::{Bucket, Curve};

const WIDTH: f64 = 560.0;
const HEIGHT: f64 = 280.0;
const LEFT: f64 = 58.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = HEIGHT - 38.0;
/// The classes `c0` to `c5` of the style sheet.
const COLOURS: usize = 6;
/// A curve with no more points than this marks each one.
const MOST_MARKED_POINTS: usize = 30;

/// The range of a chart's values.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scale {
    /// From the lowest value to the highest.
    Fitted,
    FromZero,
    /// Fitted, and logarithmic if the values span more than two powers of ten.
    Wide,
}

/// A figure of named curves over the steps up to `last_step`; empty if they have no points.
pub(super) fn chart(
    title: &str,
    curves: &[(&str, &Curve)],
    last_step: u64,
    scale: Scale,
) -> String {
    let buckets = || curves.iter().flat_map(|(_, curve)| curve.buckets());
    let (Some(low), Some(high)) = (
        buckets().map(|bucket| bucket.low).reduce(f64::min),
        buckets().map(|bucket| bucket.high).reduce(f64::max),
    ) else {
        return String::new();
    };
    let plot = Plot { steps: Axis::of_steps(last_step), values: Axis::of_values(low, high, scale) };
    let (mut legend, mut lines) = (String::new(), String::new());
    for (index, (name, curve)) in curves.iter().enumerate() {
        let class = format!("c{}", index % COLOURS);
        if curves.len() > 1 && !curve.buckets().is_empty() {
            legend += &format!("<span><i class=\"{class}\"></i>{}</span>", escape(name));
        }
        lines += &format!("<g class=\"{class}\">{}</g>\n", plot.curve(curve.buckets()));
    }
    format!(
        "<figure><figcaption><b>{title}</b>{legend}</figcaption>\n\
         <svg viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"{title} by step\">\n\
         {}{lines}</svg></figure>\n",
        plot.grid()
    )
}

/// `value` in at most five significant digits, as in 0.25, 71k and 3e-4.
pub(super) fn short(value: f64) -> String {
    let rounded = |value: f64| format!("{value:.4e}").parse().unwrap_or(value);
    match value.abs() {
        0.0 => "0".to_owned(),
        0.01..1e4 => format!("{}", rounded(value)),
        1e4..1e6 => format!("{}k", rounded(value / 1e3)),
        1e6..1e9 => format!("{}M", rounded(value / 1e6)),
        _ if value.is_finite() => format!("{:e}", rounded(value)),
        _ => "not finite".to_owned(),
    }
}

struct Plot {
    steps: Axis,
    values: Axis,
}

impl Plot {
    fn x(&self, step: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * self.steps.share(step)
    }

    fn y(&self, value: f64) -> f64 {
        BOTTOM + (TOP - BOTTOM) * self.values.share(value)
    }

    fn grid(&self) -> String {
        let label = |x: f64, y: f64, anchor: &str, text: &str| {
            svg::text((x, y), &format!("text-anchor=\"{anchor}\""), text)
        };
        let mut grid = label((LEFT + RIGHT) / 2.0, HEIGHT - 3.0, "middle", "step");
        for value in self.values.ticks() {
            let y = self.y(value);
            grid += &format!("<path class=\"rule\" d=\"M{LEFT} {y:.1}H{RIGHT}\"/>");
            grid += &label(LEFT - 8.0, y + 4.0, "end", &short(value));
        }
        for step in self.steps.ticks() {
            let x = self.x(step);
            grid += &format!("<path class=\"rule\" d=\"M{x:.1} {BOTTOM}v5\"/>");
            grid += &label(x, BOTTOM + 19.0, "middle", &short(step));
        }
        grid
    }

    /// A line through the buckets' means, over a band between their extremes.
    fn curve(&self, buckets: &[Bucket]) -> String {
        let point = |step, value| format!("{:.1},{:.1} ", self.x(step), self.y(value));
        let mut drawing = String::new();
        if buckets.iter().any(|bucket| bucket.low < bucket.high) {
            let highs = buckets.iter().map(|it| point(it.step(), it.high));
            let lows = buckets.iter().rev().map(|it| point(it.step(), it.low));
            drawing += &format!("<polygon points=\"{}\"/>", String::from_iter(highs.chain(lows)));
        }
        let means: String = buckets.iter().map(|it| point(it.step(), it.mean())).collect();
        drawing += &format!("<polyline points=\"{means}\"/>");
        if buckets.len() <= MOST_MARKED_POINTS {
            drawing.extend(buckets.iter().map(|bucket| {
                let (x, y) = (self.x(bucket.step()), self.y(bucket.mean()));
                let tip =
                    format!("<title>step {}: {}</title>", bucket.step(), short(bucket.mean()));
                format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3\">{tip}</circle>")
            }));
        }
        drawing
    }
}

/// A range with round ticks. On a logarithmic axis all three numbers are exponents.
struct Axis {
    low: f64,
    high: f64,
    spacing: f64,
    logarithmic: bool,
}

impl Axis {
    fn of_steps(last: u64) -> Self {
        let high = last.max(1) as f64;
        Self { low: 0.0, high, spacing: round_spacing(high).max(1.0), logarithmic: false }
    }

    fn of_values(low: f64, high: f64, scale: Scale) -> Self {
        let logarithmic = scale == Scale::Wide && low > 0.0 && high > 100.0 * low;
        let (low, high) = match scale {
            _ if logarithmic => (low.log10(), high.log10()),
            Scale::FromZero => (low.min(0.0), high),
            Scale::Fitted | Scale::Wide => (low, high),
        };
        // Ticks any closer would all get the same label.
        let span = (high - low).max(high.abs() / 500.0);
        let spacing = round_spacing(if span > 0.0 { span } else { 1.0 });
        let spacing = if logarithmic { spacing.ceil() } else { spacing };
        let low = (low / spacing).floor() * spacing;
        let high = ((high / spacing - 1e-9).ceil() * spacing).max(low + spacing);
        Self { low, high, spacing, logarithmic }
    }

    /// How far along the axis `value` is, from 0 to 1.
    fn share(&self, value: f64) -> f64 {
        let value = if self.logarithmic { value.log10() } else { value };
        (value - self.low) / (self.high - self.low)
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        let count = ((self.high - self.low) / self.spacing + 1e-6).min(12.0) as u32;
        let ticks = (0..=count).map(|index| self.low + f64::from(index) * self.spacing);
        ticks.map(|tick| if self.logarithmic { 10f64.powf(tick) } else { tick })
    }
}

/// 1, 2 or 5 times a power of ten that cuts `span` into at most six parts.
fn round_spacing(span: f64) -> f64 {
    let least = span / 6.0;
    let power = 10f64.powf(least.log10().floor());
    power * [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= least).unwrap_or(10.0)
}
