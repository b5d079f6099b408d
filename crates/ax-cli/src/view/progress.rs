//! Progress bars, which appear only on a terminal and only once something is slow.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tokio::time::sleep;

const REDRAW: Duration = Duration::from_millis(100);

/// Awaits `work`, and shows the hidden `bar` once that has taken longer than `delay`.
pub(crate) async fn when_slow<T>(
    bar: &ProgressBar,
    delay: Duration,
    message: String,
    work: impl Future<Output = T>,
) -> T {
    style(bar, "{spinner} {msg}");
    bar.set_message(message);
    let draw = async {
        sleep(delay).await;
        bar.set_draw_target(ProgressDrawTarget::stderr());
        loop {
            bar.tick();
            sleep(REDRAW).await;
        }
    };
    let result = tokio::select! {
        result = work => result,
        never = draw => never,
    };
    bar.finish_and_clear();
    result
}

/// Turns the spinner into a bar that counts to `total`.
pub(crate) fn count(bar: &ProgressBar, total: usize) {
    style(bar, "{spinner} {msg} {wide_bar} {pos}/{len} {elapsed}");
    bar.set_length(total as u64);
    bar.set_position(0);
}

fn style(bar: &ProgressBar, template: &'static str) {
    bar.set_style(ProgressStyle::with_template(template).expect("the templates in this file are valid"));
}
