//! Checks of the kernel, the agent's privileges and limits, and the other processes.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use nix::sys::statvfs::{FsFlags, statvfs};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Diagnosis;
use crate::cli::daemon::mode_name;
use crate::model::Id;
use crate::settings::Mode;
use crate::source::neutron::Dialect;
use crate::store::check_mode;

const OLDEST_KERNEL: (u32, u32) = (5, 6);
const LEAST_FREE_BYTES: u64 = 16 << 20;
/// Its namespace, netlink and packet sockets and process handles, with room for a change.
const DESCRIPTORS_PER_BALANCER: u64 = 10;
const DESCRIPTORS_SPARE: u64 = 256;

pub fn privileges() -> Diagnosis {
    use CapabilitySet as Set;
    let for_networks = Set::NET_ADMIN | Set::NET_BIND_SERVICE | Set::NET_RAW | Set::SYS_ADMIN;
    let needed = for_networks | Set::KILL | Set::SETGID | Set::SETUID | Set::SYS_CHROOT | Set::SYS_PTRACE;
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let missing: Vec<_> = needed.difference(held).iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
    if missing.is_empty() {
        Diagnosis::ok("every capability that the agent needs")
    } else {
        Diagnosis::failure(format!("missing {}", missing.join(", ")), "run as root; in a container, grant it these")
    }
}

pub fn kernel() -> Diagnosis {
    let release =
        nix::sys::utsname::uname().map(|name| name.release().to_string_lossy().into_owned()).unwrap_or_default();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|number| number.parse().ok());
    if numbers.next().zip(numbers.next()) >= Some(OLDEST_KERNEL) {
        Diagnosis::ok(format!("Linux {release}"))
    } else {
        let (major, minor) = OLDEST_KERNEL;
        Diagnosis::failure(
            format!("Linux {release} has no pidfd to watch haproxy by"),
            format!("boot Linux {major}.{minor} or later"),
        )
    }
}

pub fn python_agent() -> Diagnosis {
    let python_agent = |process: &Path| {
        let program = fs::read_link(process.join("exe")).ok()?;
        let command_line = fs::read(process.join("cmdline")).ok()?;
        // The script follows the interpreter, unless the process has put its own name first.
        let words = command_line.split(|byte| matches!(byte, 0 | b' ')).take(3);
        let words = words.map(|word| word.strip_suffix(b".python").unwrap_or(word));
        let mut names = [Dialect::V1, Dialect::V2].into_iter().map(|dialect| dialect.names().binary);
        let name = names.find(|name| words.clone().any(|word| word.ends_with(name.as_bytes())))?;
        program.file_name()?.to_str()?.starts_with("python").then_some(name)
    };
    let mut processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    match processes.find_map(|process| Some((python_agent(&process.path())?, process))) {
        None => Diagnosis::ok("not running"),
        Some((name, process)) => Diagnosis::failure(
            format!("{name} runs as process {}", process.file_name().display()),
            "stop and disable it: two agents would take each other's messages. Its load balancers are adopted",
        ),
    }
}

pub fn state_directory(path: &Path, mode: Mode) -> Diagnosis {
    if let Err(cause) = check_mode(path, &mode_name(mode)) {
        return Diagnosis::failure(cause, "name the directory that this mode has used, or a new one");
    }
    let (shown, remedy) = (path.display(), "or set [haproxy] loadbalancer_state_path");
    let existing = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(path);
    match statvfs(existing) {
        Err(cause) => Diagnosis::failure(format!("cannot examine {shown}: {cause}"), format!("repair it, {remedy}")),
        Ok(_) if !existing.is_dir() => {
            Diagnosis::failure(format!("{} is not a directory", existing.display()), format!("move it away, {remedy}"))
        }
        Ok(disk) if disk.flags().contains(FsFlags::ST_RDONLY) => {
            Diagnosis::failure(format!("{shown} is read-only"), format!("mount it writable, {remedy}"))
        }
        Ok(disk) if disk.blocks_free().saturating_mul(disk.fragment_size()) < LEAST_FREE_BYTES => {
            let cause = format!("{shown} has less than {} MiB free", LEAST_FREE_BYTES >> 20);
            Diagnosis::failure(cause, format!("make room, {remedy}"))
        }
        Ok(_) => Diagnosis::ok(shown),
    }
}

/// The load balancers' namespaces that the state directory does not record, if there are any.
pub fn orphans(state: &Path, inherited: &[Id]) -> Option<Diagnosis> {
    let names = fs::read_dir("/run/netns").ok()?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let is_known = |id: &str| state.join("v2").join(id).exists() || inherited.iter().any(|it| **it == *id);
    let is_orphan = |name: &String| name.strip_prefix("qlbaas-").is_some_and(|id| !is_known(id));
    let orphans: BTreeSet<_> = names.filter(is_orphan).collect();
    let more = if orphans.len() > 1 { format!(" and {} more", orphans.len() - 1) } else { String::new() };
    Some(Diagnosis::warning(
        format!("it does not record the namespace {}{more}, which may still serve", orphans.first()?),
        "unless another agent has it or its source lists it, remove it with `lbaas-agent release ID`",
    ))
}

pub fn descriptors(max_connections: u32, balancers: usize) -> Diagnosis {
    let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let for_agent = DESCRIPTORS_PER_BALANCER * balancers as u64 + DESCRIPTORS_SPARE;
    // A connection has a client's end and a member's.
    let for_haproxy = 2 * u64::from(max_connections) + DESCRIPTORS_SPARE;
    let remedy = format!("raise it to {} with LimitNOFILE or `ulimit -Hn`", for_agent.max(for_haproxy));
    if limit < for_agent {
        Diagnosis::failure(format!("the hard limit of {limit} is too low for the agent"), remedy)
    } else if limit < for_haproxy {
        let cause = format!("the hard limit of {limit} caps listeners below {max_connections} connections");
        Diagnosis::warning(cause, format!("{remedy}, or lower [haproxy] max_connections"))
    } else {
        Diagnosis::ok(format!("the hard limit is {limit}"))
    }
}
