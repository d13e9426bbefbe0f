//! Text in SVG, for timelines and for the charts of a run's report.

/// `text` as the content of an SVG or HTML element.
pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// An element that shows `text` at `(x, y)`.
pub fn text((x, y): (f64, f64), attributes: &str, text: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {attributes}>{}</text>\n", escape(text))
}
