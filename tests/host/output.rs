//! Logs and scrapes that nobody reads hold up nothing.

use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::Signal;

use crate::support::*;

const METRICS: &str = "metrics_address = 127.0.0.1:9876";
const JOURNAL: &str = "/run/systemd/journal/socket";
const NOTICE: &str = "lines, because this log was too slow or could not be written";

/// A load balancer with no members, which is enough for an access log.
fn logging_balancer(vip: &str) -> String {
    format!("access_log: true\n{}", http_balancer(vip, &[]))
}

fn dropped_at(place: &str) -> usize {
    let (page, series) = (sh("curl -fsS 127.0.0.1:9876/metrics"), format!("dropped_total{{at=\"{place}\"}} "));
    page.split_once(&series).expect(&series).1.lines().next().unwrap().parse().unwrap()
}

fn request(host: &Host, address: &str, path: &str, times: usize) {
    (0..times).for_each(|_| assert_eq!(host.client.get(address, path).status, 503));
}

/// A pipe that takes nothing more.
fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = io::pipe().unwrap();
    let size = nix::fcntl::fcntl(&writer, nix::fcntl::FcntlArg::F_GETPIPE_SZ).unwrap();
    writer.write_all(&vec![b'\n'; size as usize]).unwrap();
    (reader, writer)
}

/// A socket at `path` that takes nothing more.
fn full_socket(path: &str) -> UnixDatagram {
    let (socket, sender) = (UnixDatagram::bind(path).unwrap(), UnixDatagram::unbound().unwrap());
    sender.set_nonblocking(true).unwrap();
    while sender.send_to(b"", path).is_ok() {}
    socket
}

fn launch(agent: &Agent, command: &mut Command, stderr: impl Into<Stdio>) -> Child {
    let process = command.stdin(Stdio::null()).stderr(stderr).spawn().unwrap();
    eventually("the agent to answer", || agent.cli(&["status"]).ok());
    process
}

fn exit_code(process: &mut Child) -> Option<i32> {
    eventually("the agent to end", || process.try_wait().unwrap().ok_or("it runs")).code()
}

fn kill_haproxy(id: &str) -> i32 {
    let pid = haproxy_pids(id)[0];
    signal(pid, Signal::SIGKILL);
    pid
}

/// A change, a respawn, `status` and SIGTERM.
fn assert_supervises(agent: &Agent, mut process: Child) {
    agent.apply("web", &http_balancer("192.0.2.10", &[]));
    let dead = kill_haproxy("web");
    wait_for("a respawn", || haproxy_pids("web").iter().any(|pid| *pid != dead));
    agent.cli(&["status"]).ok().unwrap();
    signal(process.id().cast_signed(), Signal::SIGTERM);
    assert_eq!(exit_code(&mut process), Some(0));
}

#[test]
fn the_agent_works_with_every_destination_stalled() {
    isolated(|_| {
        sh(&format!("mkdir -p /run/systemd/journal; mkfifo {SCRATCH}/fifo"));
        let notify = format!("{SCRATCH}/notify");
        let (_journal, _systemd, (_reader, stderr)) = (full_socket(JOURNAL), full_socket(&notify), full_pipe());
        let agent = Agent::new(&format!("use_stderr = true\nuse_journal = true\nlog_file = {SCRATCH}/fifo"));
        let process = launch(&agent, agent.command().env("NOTIFY_SOCKET", &notify), stderr);
        assert_supervises(&agent, process);
    });
}

#[test]
fn systemd_hears_of_readiness_once_it_reads_again() {
    isolated(|_| {
        let (agent, notify) = (Agent::new(""), format!("{SCRATCH}/notify"));
        let systemd = full_socket(&notify);
        let mut command = agent.command();
        command.env("NOTIFY_SOCKET", &notify);
        agent.spawn(command);
        eventually("the agent to answer", || agent.cli(&["resync"]).ok());
        systemd.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut message = [0; 256];
        while systemd.recv(&mut message).map(|length| &message[..length] != b"READY=1\n").unwrap() {}
    });
}

#[test]
fn the_agent_works_on_a_stopped_terminal() {
    isolated(|_| {
        let terminal = nix::pty::openpty(None, None).unwrap();
        nix::sys::termios::tcflow(&terminal.slave, nix::sys::termios::FlowArg::TCOOFF).unwrap();
        // A slow haproxy keeps a backlog for long enough that the progress bar is drawn.
        let haproxy = format!("{SCRATCH}/haproxy");
        fs::write(&haproxy, "#!/bin/sh\ncase $* in *-D*) sleep 0.7;; esac\nexec haproxy \"$@\"\n").unwrap();
        sh(&format!("chmod +x {haproxy}"));
        let agent = Agent::new(&format!("parallelism = 1\n[haproxy]\nbinary = {haproxy}"));
        for (id, vip) in [("a", "192.0.2.11"), ("b", "192.0.2.12")] {
            agent.write(id, &http_balancer(vip, &[]));
        }
        let process = launch(&agent, agent.command().env("TERM", "xterm"), terminal.slave);
        ["a", "b"].into_iter().for_each(|id| drop(agent.wait_until_applied(id)));
        assert_supervises(&agent, process);
    });
}

#[test]
fn an_exit_waits_briefly_for_its_last_lines_and_never_for_long() {
    isolated(|_| {
        let agent = Agent::new("[agent]\ncheck_child_processes_action = exit");
        let (_reader, stderr) = full_pipe();
        let mut process = launch(&agent, &mut agent.command(), stderr.try_clone().unwrap());
        agent.apply("web", &http_balancer("192.0.2.10", &[]));

        // A second agent for the same state directory fails after its log has started.
        let mut second = agent.command().stderr(stderr).spawn().unwrap();
        let heard = run(&mut agent.command());
        assert!(heard.code == Some(1) && heard.stderr.contains("lbaas-agent: "), "{heard:?}");
        kill_haproxy("web");
        assert_eq!([&mut second, &mut process].map(exit_code), [Some(1); 2]);
    });
}

#[test]
fn a_flood_into_a_stalled_log_is_counted_and_costs_nobody_else_a_line() {
    isolated(|host| {
        let (agent, (mut reader, stderr)) = (Agent::new(METRICS), full_pipe());
        let mut process = launch(&agent, &mut agent.command(), stderr);
        agent.apply("flood", &logging_balancer("192.0.2.10"));
        agent.apply("quiet", &logging_balancer("192.0.2.11"));
        let long = format!("/{}", "x".repeat(900));
        wait_for("a line to be dropped", || {
            host.client.sh(&format!("wrk -t1 -c4 -d1 http://192.0.2.10{long}"));
            dropped_at("stderr") > 0
        });
        request(host, "192.0.2.11:80", "/quiet", 20);
        agent.apply("later", &http_balancer("192.0.2.12", &[]));

        let path = format!("{SCRATCH}/log");
        let mut copy = File::create(&path).unwrap();
        let copier = std::thread::spawn(move || io::copy(&mut reader, &mut copy));
        let log = || fs::read_to_string(&path).unwrap();
        wait_for_eq("the quiet one's lines", || log().matches("GET /quiet").count(), 20);
        let count_in = |text: &str| text.trim_end().rsplit_once(" dropped ")?.1.parse::<usize>().ok();
        let told = || log().split(NOTICE).filter_map(count_in).sum::<usize>();
        wait_for("every drop to be told", || told() == dropped_at("stderr"));
        signal(process.id().cast_signed(), Signal::SIGTERM);
        assert_eq!(exit_code(&mut process), Some(0));
        copier.join().unwrap().unwrap();
        assert!(log().contains("lb_id=later") && log().contains("stopping; "));
    });
}

#[test]
fn a_full_disk_sends_lines_to_standard_error_and_the_file_says_so_later() {
    isolated(|host| {
        let disk = format!("{SCRATCH}/disk");
        sh(&format!("mkdir {disk}; mount -t tmpfs -o size=8k tmpfs {disk}"));
        let agent = Agent::start(&format!("{METRICS}\nlog_file = {disk}/log"));
        agent.apply("web", &logging_balancer("192.0.2.10"));
        request(host, "192.0.2.10:80", "/early", 99);
        request(host, "192.0.2.10:80", "/last", 1);
        agent.wait_for_log("GET /last");
        let dropped = dropped_at("file");
        assert_eq!(agent.log().lines().count(), dropped);

        sh(&format!("mount -o remount,size=1m {disk}"));
        request(host, "192.0.2.10:80", "/late", 1);
        let log = || fs::read_to_string(format!("{disk}/log")).unwrap();
        wait_for("the notice", || log().contains(&format!("dropped {dropped} {NOTICE}")));
        // The line that was cut short does not run into the next.
        assert_eq!(log().lines().find(|line| line.contains("GET /late")).unwrap().matches("Z INFO").count(), 1);
    });
}

#[test]
fn access_lines_wait_for_the_agent_and_those_that_cannot_are_counted() {
    isolated(|host| {
        let limit = || fs::read_to_string("/proc/sys/net/unix/max_dgram_qlen").unwrap();
        let (limit_before, agent) = (limit(), Agent::start(METRICS));
        agent.apply("web", &logging_balancer("192.0.2.10"));
        let logged = |path| agent.log().matches(&format!("GET {path} ")).count();
        agent.while_paused(|| request(host, "192.0.2.10:80", "/burst", 100));
        wait_for_eq("the burst's lines", || logged("/burst"), 100);
        assert_eq!(limit(), limit_before);

        agent.while_paused(|| request(host, "192.0.2.10:80", "/beyond", 4200));
        agent.wait_for_log("haproxy dropped access lines");
        wait_for_eq("the lines that are accounted for", || logged("/beyond") + dropped_at("haproxy"), 4200);
    });
}

#[test]
fn a_crowd_on_the_metrics_port_takes_few_descriptors_and_keeps_nobody_out() {
    isolated(|_| {
        let agent = Agent::start(METRICS);
        let descriptors = || fs::read_dir(format!("/proc/{}/fd", agent.pid())).unwrap().count();
        let before = descriptors();
        let openings = ["", "GET /metr", "GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n"];
        let mut crowd: Vec<_> = (openings.iter().cycle().take(600))
            .map(|opening| {
                let mut stream = TcpStream::connect("127.0.0.1:9876").unwrap();
                // It may already have had to make room.
                _ = stream.write_all(opening.as_bytes());
                stream
            })
            .collect();
        assert_eq!(sh("curl -fsS 127.0.0.1:9876/healthz"), "ok\n");
        assert!(sh("curl -fsS 127.0.0.1:9876/metrics").ends_with("# EOF\n"));
        assert!(descriptors() < before + 80, "{} after {before}", descriptors());
        crowd[0].set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(crowd[0].read(&mut [0]).unwrap(), 0);
    });
}
