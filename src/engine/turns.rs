//! Builds and removals take turns. A change to what already runs takes none, and so never waits behind them.

use std::time::Duration;

use tokio::sync::Semaphore;

/// Work that outlasts `longest` goes on, and gives its turn to the next. It takes no memory until it begins.
pub async fn in_turn<F: Future>(
    queue: &Semaphore,
    longest: Duration,
    is_exempt: bool,
    work: impl FnOnce() -> F,
) -> F::Output {
    let turn = if is_exempt { None } else { Some(queue.acquire().await) };
    let mut work = Box::pin(work());
    if let Some(_turn) = turn
        && let Ok(result) = tokio::time::timeout(longest, &mut work).await
    {
        return result;
    }
    work.await
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_build_waits_for_at_most_one_turn_of_another_and_a_change_for_none() {
        let (queue, start) = (Semaphore::new(1), Instant::now());
        let begins = |is_exempt, seconds| {
            in_turn(&queue, Duration::from_secs(5), is_exempt, move || async move {
                let began = start.elapsed().as_secs();
                sleep(Duration::from_secs(seconds)).await;
                began
            })
        };
        let all = [begins(false, 2), begins(false, 60), begins(false, 1), begins(true, 1)];
        assert_eq!(futures_util::future::join_all(all).await, [0, 2, 7, 0]);
    }
}
