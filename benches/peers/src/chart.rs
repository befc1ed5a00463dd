//! One row of a table as an SVG bar chart.

const ROW: usize = 26;
const LABEL_WIDTH: usize = 190;
const BAR_WIDTH: f64 = 420.0;

/// The first figure is highlighted. Names are the benchmark's own, and need no escaping.
pub fn draw(title: &str, figures: &[(&str, f64)]) -> String {
    let longest = figures.iter().map(|&(_, value)| value).fold(0.0, f64::max);
    let mut sorted = figures.to_vec();
    sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
    let height = ROW * (figures.len() + 2);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='680' height='{height}' \
         font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='22' font-weight='bold'>{title}</text>\n"
    );
    for (row, (name, value)) in sorted.into_iter().enumerate() {
        let (top, width) = (ROW * row + 38, BAR_WIDTH * value / longest);
        let (baseline, after_bar) = (top + 14, LABEL_WIDTH as f64 + width + 6.0);
        let colour = if name == figures[0].0 {
            "#1f6feb"
        } else {
            "#9aa4b1"
        };
        svg += &format!(
            "<text x='10' y='{baseline}'>{name}</text>\
             <rect x='{LABEL_WIDTH}' y='{top}' width='{width:.0}' height='19' fill='{colour}'/>\
             <text x='{after_bar:.0}' y='{baseline}'>{value:.0}</text>\n"
        );
    }
    svg + "</svg>\n"
}
