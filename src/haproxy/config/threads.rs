//! How many threads haproxy has.
//!
//! Each takes memory and a task while idle, and haproxy cannot add one as it runs. So a load balancer that is not told
//! a number starts with one, and is reloaded with more once it is busy. The configuration notes that it has been.

use super::Site;
use crate::haproxy::layout::{Layout, global_section};
use crate::model::LoadBalancer;
use crate::settings;

const HAVE_GROWN: &str = "# Its threads have grown to ";

pub(super) struct Threads {
    pub count: u16,
    /// A comment that `grown_threads` reads.
    pub note: Option<String>,
}

impl Threads {
    pub fn new(lb: &LoadBalancer, settings: &settings::Haproxy, site: &Site) -> Self {
        let Some(most) = most_threads(lb, settings, site.cores) else {
            return Self { count: lb.tuning.threads.or(settings.threads).unwrap_or(1), note: None };
        };
        let count = site.busy_threads.clamp(1, most);
        Self { count, note: (count > 1).then(|| format!("{HAVE_GROWN}{count}")) }
    }
}

/// How far they may grow, unless their number is given.
pub fn most_threads(lb: &LoadBalancer, settings: &settings::Haproxy, cores: u16) -> Option<u16> {
    // Threads beyond a quota would only be stopped sooner, perhaps while they hold a lock.
    let by_cpu = settings.cpu_limit.map(|percent| u64::from(percent.div_ceil(100)));
    // Draining processes and keepalived count against the same limit.
    let by_tasks = settings.task_limit.map(|tasks| tasks / 4);
    let limits = [by_cpu, by_tasks].into_iter().flatten().filter_map(|limit| limit.try_into().ok());
    let most = limits.fold(settings.max_threads.min(cores), u16::min).max(1);
    lb.tuning.threads.or(settings.threads).is_none().then_some(most)
}

/// What a configuration's threads have grown to, or else 1.
pub fn grown_threads(config: &str) -> u16 {
    let noted = global_section(config).lines().find_map(|line| line.trim().strip_prefix(HAVE_GROWN)?.parse().ok());
    noted.unwrap_or(1)
}

/// False if an operator's template has the last word on the number, or the Python agent wrote the configuration.
pub fn sets_threads(config: &str) -> bool {
    let layout = Layout::parse(global_section(config));
    let lines = layout.sections.iter().flat_map(|section| &section.lines);
    lines.filter(|line| line.starts_with("nbthread")).count() == 1
}
