//! Pictures of a timeline, as text and as SVG.

use std::fmt::Write;

use crate::{Rank, Span, Timeline, Work, svg};

const WIDTH: f64 = 1200.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = 12.0;
const HEADING: f64 = 34.0;
const LANE: f64 = 26.0;
const CHART: f64 = 120.0;
const CURVE_COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];

/// Step curves to draw beneath the lanes, on the same time axis.
#[derive(Clone, Debug, PartialEq)]
pub struct Chart {
    /// What the curves show, with its unit.
    pub title: String,
    /// For each rank, the times at which its value changes, with the new value.
    pub curves: Vec<Vec<(f64, f64)>>,
}

impl Timeline {
    /// A line for each rank, with `columns_per_unit` characters for each unit of time.
    ///
    /// An action shows as its [letter](Work::letter) and micro-batch. The letter is in lower case
    /// on every second stage of a rank, and dots mark idle time.
    pub fn to_text(&self, columns_per_unit: usize) -> String {
        let column = |time: f64| (time * columns_per_unit as f64).round() as usize;
        let digits = (self.map.ranks() - 1).to_string().len();
        let mut text = String::new();
        for rank in self.ranks() {
            let mut line = String::new();
            for span in self.spans(rank) {
                let gap = column(span.start).saturating_sub(line.len());
                line.extend((0..gap).map(|at| if at % columns_per_unit == 0 { '.' } else { ' ' }));
                let width = column(span.end).saturating_sub(line.len());
                let _ = write!(line, "{:width$.width$}", self.label(span));
            }
            let _ = writeln!(text, "rank {rank:digits$}  {}", line.trim_end());
        }
        text
    }

    fn is_second_stage(&self, span: &Span) -> bool {
        self.map.slot_of(span.action.stage) % 2 == 1
    }

    fn label(&self, span: &Span) -> String {
        let letter = span.action.work.letter();
        let letter = if self.is_second_stage(span) { letter.to_ascii_lowercase() } else { letter };
        format!("{letter}{}", span.action.micro_batch)
    }

    /// The number of stage activations that each rank holds, as a chart for [`Self::to_svg`].
    pub fn held_chart(&self) -> Chart {
        let curve =
            |rank| self.held(rank).into_iter().map(|(time, held)| (time, held as f64)).collect();
        Chart {
            title: "Stage activations held".to_owned(),
            curves: self.ranks().map(curve).collect(),
        }
    }

    /// An SVG document with a lane for each rank, and `chart` beneath them.
    pub fn to_svg(&self, title: &str, chart: Option<&Chart>) -> String {
        let lanes_end = HEADING + LANE * self.map.ranks() as f64;
        let height = lanes_end + RIGHT + chart.map_or(0.0, |_| HEADING + CHART);
        let mut svg = format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" \
             font-family=\"sans-serif\" font-size=\"12\">\n\
             <rect width=\"{WIDTH}\" height=\"{height}\" fill=\"white\"/>\n"
        );
        write_text(&mut svg, (LEFT, HEADING - 13.0), "font-weight=\"bold\"", title);
        self.write_legend(&mut svg);
        for rank in self.ranks() {
            self.write_lane(&mut svg, rank);
        }
        if let Some(chart) = chart {
            self.write_chart(&mut svg, chart, lanes_end + HEADING);
        }
        svg + "</svg>\n"
    }

    fn x(&self, time: f64) -> f64 {
        LEFT + (WIDTH - LEFT - RIGHT) * time / self.duration().max(f64::MIN_POSITIVE)
    }

    fn write_legend(&self, svg: &mut String) {
        let any = |test: &dyn Fn(&Span) -> bool| {
            self.ranks().any(|rank| self.spans(rank).iter().any(test))
        };
        let works = [
            (Work::Forward, "forward"),
            (Work::Backward, "backward"),
            (Work::BackwardInput, "input gradient"),
            (Work::BackwardWeight, "weight gradient"),
        ];
        let present = works.into_iter().filter(|(work, _)| any(&|span| span.action.work == *work));
        let entries: Vec<_> = present.map(|(work, name)| (colour(work, false), name)).collect();
        for (from_right, (fill, name)) in entries.into_iter().rev().enumerate() {
            let x = WIDTH - 120.0 * (from_right + 1) as f64;
            let _ = writeln!(
                svg,
                "<rect x=\"{x}\" y=\"11\" width=\"12\" height=\"12\" fill=\"{fill}\"/>"
            );
            write_text(svg, (x + 16.0, HEADING - 13.0), "", name);
        }
    }

    fn write_lane(&self, svg: &mut String, rank: Rank) {
        let top = HEADING + LANE * rank.0 as f64;
        let name_style = format!("fill=\"{}\"", curve_colour(rank.0));
        write_text(svg, (6.0, top + 16.0), &name_style, &format!("rank {rank}"));
        let write_box = |svg: &mut String, start: f64, end: f64, fill: &str| {
            let width = self.x(end) - self.x(start);
            // A gap shows where one action ends, unless it would swallow the action.
            let (x, width, height) = (self.x(start), width - (width / 8.0).min(1.0), LANE - 3.0);
            let _ = writeln!(
                svg,
                "<rect x=\"{x:.2}\" y=\"{top}\" width=\"{width:.2}\" height=\"{height}\" fill=\"{fill}\"/>"
            );
        };
        for span in self.spans(rank) {
            write_box(
                svg,
                span.start,
                span.end,
                colour(span.action.work, self.is_second_stage(span)),
            );
            let number = span.action.micro_batch.to_string();
            if self.x(span.end) - self.x(span.start) >= 7.0 * number.len() as f64 + 2.0 {
                let middle = self.x((span.start + span.end) / 2.0);
                write_text(svg, (middle, top + 16.0), "text-anchor=\"middle\"", &number);
            }
        }
    }

    fn write_chart(&self, svg: &mut String, chart: &Chart, top: f64) {
        let most = chart.curves.iter().flatten().map(|&(_, value)| value).fold(0.0, f64::max);
        let bottom = top + CHART;
        write_text(svg, (LEFT, top - 10.0), "font-weight=\"bold\"", &chart.title);
        let peak = format!("{}", (most * 100.0).round() / 100.0);
        write_text(svg, (LEFT - 6.0, top + 4.0), "text-anchor=\"end\"", &peak);
        write_text(svg, (LEFT - 6.0, bottom + 4.0), "text-anchor=\"end\"", "0");
        let right = WIDTH - RIGHT;
        let _ = writeln!(
            svg,
            "<path d=\"M{LEFT} {top}V{bottom}H{right}\" fill=\"none\" stroke=\"#999\"/>"
        );
        for (rank, curve) in chart.curves.iter().enumerate() {
            let mut path = format!("M{LEFT} {bottom}");
            for &(time, value) in curve {
                let y = bottom - CHART * value / most.max(f64::MIN_POSITIVE);
                let _ = write!(path, "H{:.1}V{y:.1}", self.x(time));
            }
            let stroke = curve_colour(rank);
            let _ = writeln!(
                svg,
                "<path d=\"{path}H{right}\" fill=\"none\" stroke=\"{stroke}\" stroke-width=\"1.5\"/>"
            );
        }
    }
}

fn colour(work: Work, is_second_stage: bool) -> &'static str {
    let shades = match work {
        Work::Forward => ["#a6cee3", "#5b9fd0"],
        Work::Backward | Work::BackwardInput => ["#fdcf8f", "#f59a3c"],
        Work::BackwardWeight => ["#bfe3a0", "#6dbb5a"],
    };
    shades[usize::from(is_second_stage)]
}

fn curve_colour(rank: usize) -> &'static str {
    CURVE_COLOURS[rank % CURVE_COLOURS.len()]
}

fn write_text(svg: &mut String, place: (f64, f64), attributes: &str, text: &str) {
    *svg += &svg::text(place, attributes, text);
}
