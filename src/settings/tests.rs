use std::fs;
use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::resolve::Spec;
use super::*;

fn error(text: &str) -> String {
    Settings::parse(text).unwrap_err().to_string()
}

fn warnings(text: &str) -> Vec<String> {
    Settings::parse(text).unwrap().warnings
}

#[test]
fn defaults_are_the_python_agents() {
    let settings = Settings::parse("").unwrap();
    assert_eq!(settings.haproxy.loadbalancer_state_path, Path::new("/var/lib/neutron/lbaas"));
    assert_eq!(settings.agent.host, nix::unistd::gethostname().unwrap().to_str().unwrap());
    assert_eq!([settings.agent.periodic_interval, settings.agent.report_interval], [10, 30].map(Duration::from_secs));
    assert_eq!(settings.messaging.control_exchange, "neutron");
}

#[test]
fn the_other_modes_have_defaults_of_their_own() {
    let load = |mode| Settings::load(&Flags::default(), mode).unwrap();
    assert_eq!(load(Mode::Standalone).haproxy.loadbalancer_state_path, Path::new(STANDALONE_STATE_DIR));
    assert_eq!(load(Mode::Octavia).messaging.control_exchange, "octavia");
    assert_eq!(load(Mode::Octavia).messaging.heartbeat_timeout_threshold.as_secs(), 10);
}

#[test]
fn the_options_from_before_transport_url_name_the_broker_unless_it_is_set() {
    let url = |text: &str| Settings::parse(text).unwrap().messaging.transport_url.expose().to_owned();
    assert_eq!(url(""), "rabbit://");
    assert_eq!(url("[DEFAULT]\nrabbit_host = mq"), "rabbit://guest:guest@mq:5672/%2F");
    let cluster = "[oslo_messaging_rabbit]\nrabbit_hosts = a:1, [::1],b\nrabbit_port = 2\nrabbit_userid = u\n\
                   rabbit_password = p@,$$\nrabbit_virtual_host = v";
    assert_eq!(url(cluster), "rabbit://u:p%40%2C%24@a:1,u:p%40%2C%24@[::1]:2,u:p%40%2C%24@b:2/v");
    let both = "[DEFAULT]\ntransport_url = rabbit://new/\nrabbit_host = old\nrabbit_password = $unescaped";
    assert_eq!(url(both), "rabbit://new/");
    assert!(warnings(both)[0].ends_with("rabbit_host is ignored: transport_url names the broker"));
}

#[test]
fn later_files_win_then_flags() {
    let home = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| {
        fs::create_dir_all(home.path().join(name).parent().unwrap()).unwrap();
        fs::write(home.path().join(name), format!("[DEFAULT]\n{text}")).unwrap();
    };
    write("first.ini", "host = first\nstate_path = /first\nparallelism = 1\nlog_file = first.log");
    write("d/20.conf", "host = twenty");
    write("d/10.conf", "host = ten\nstate_path = /ten\nparallelism = 10");
    write("d/30.conf.orig", "host = leftover");
    write("last.ini", "parallelism = 99");
    let config = ["first.ini", "d", "last.ini"].map(|name| home.path().join(name)).to_vec();

    let settings =
        Settings::load(&Flags { config, log_file: Some("flag.log".into()), ..Flags::default() }, Mode::Neutron)
            .unwrap();
    assert_eq!((settings.agent.host.as_str(), settings.agent.parallelism), ("twenty", 99));
    assert_eq!(settings.haproxy.loadbalancer_state_path, Path::new("/ten/lbaas"));
    assert_eq!(settings.logging.log_file.unwrap(), Path::new("flag.log"));
}

#[test]
fn files_as_people_save_them_read_the_same() {
    let clean = "[DEFAULT]\nhost = a\ndebug = true\n[haproxy]\nthreads = 2\n";
    for saved in [
        "\u{feff}[DEFAULT]\r\nhost = a\r\ndebug = true\r\n[haproxy]\r\nthreads = 2",
        "[default]\nHost: 'a'\n  # why\ndebug=Yes \n\n; note\n[HAProxy]\n\tthreads = \"2\"\n",
        "[DEFAULT]\nhost = a\ndebug = true\nother = x,\n  threads = 9\n[haproxy]\nthreads = 2\n[nova]\nhost = $b\n",
    ] {
        assert_eq!(format!("{:?}", Settings::parse(saved).unwrap()), format!("{:?}", Settings::parse(clean).unwrap()));
    }
}

fn load_bytes(bytes: &[u8]) -> Result<Settings> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Settings::load(&Flags { config: vec![file.path().into()], ..Flags::default() }, Mode::Neutron)
}

#[test]
fn a_byte_order_mark_gives_the_encoding_and_a_comment_may_be_in_any() {
    let units = || "\u{feff}[agent]\r\navailability_zone = café".encode_utf16();
    for bytes in [
        units().flat_map(u16::to_le_bytes).collect(),
        units().flat_map(u16::to_be_bytes).collect(),
        b"[agent]\n# caf\xe9\navailability_zone = caf\xc3\xa9".to_vec(),
    ] {
        assert_eq!(load_bytes(&bytes).unwrap().agent.availability_zone, "café");
    }
}

#[test]
fn a_damaged_value_is_refused_at_its_own_line_even_if_a_reference_brings_it_in() {
    for (bytes, expected) in [
        (&b"[agent]\navailability_zone = caf\xe9"[..], ":2: [agent] availability_zone: the value is not UTF-8"),
        (b"[agent]\navailability_zone = $z\nz = caf\xe9", ":3: [agent] z: the value is not UTF-8"),
        (b"[agent]\navailability_zone = $z\nz = a\n b", ":3: [agent] z: an indented line below"),
        (b"[haproxy]\nstate_path = /caf\xe9", ":2: [haproxy] state_path: the value is not UTF-8"),
    ] {
        let error = load_bytes(bytes).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn references_are_substituted() {
    let user = |value: &str| {
        let text = format!("[DEFAULT]\nhost = h\nmy_ip = 192.0.2.1\n[service_auth]\nregion = r\nadmin_user = {value}");
        Settings::parse(&text).unwrap().service_auth.admin_user
    };
    assert_eq!(user("$host/${region}x/$my_ip/${haproxy.max_threads}"), "h/rx/192.0.2.1/8");
    assert_eq!(user(r"$$host \$host $1 ${ $"), "$host $host $1 ${ $");
}

#[test]
fn former_names_and_class_paths_are_read() {
    let text = "[DEFAULT]\nuser_group = haproxy\ninterface_driver = neutron.agent.linux.interface.OVSInterfaceDriver\n\
                [oslo_messaging_rabbit]\nrabbit_use_ssl = on";
    let settings = Settings::parse(text).unwrap();
    assert_eq!(settings.haproxy.user_group.as_deref(), Some("haproxy"));
    assert_eq!(settings.network.interface_driver, Some(InterfaceDriver::OpenVswitch));
    assert!(settings.messaging.ssl && settings.warnings.is_empty());
}

#[test]
fn limits_are_read_with_their_units() {
    let text = "[haproxy]\nmemory_limit = 512m\ncpu_limit = 150%\nuid_range = 70000-70009";
    let haproxy = Settings::parse(text).unwrap().haproxy;
    assert_eq!((haproxy.memory_limit, haproxy.cpu_limit), (Some(512 << 20), Some(150)));
    assert_eq!(haproxy.uid_range, Some(70_000..=70_009));
}

#[test]
fn the_special_values_of_openstack_have_their_meanings() {
    const RABBIT: &str = "oslo_messaging_rabbit";
    let read =
        |section, name, value| format!("{:?}", Settings::parse(&format!("[{section}]\n{name} = {value}")).unwrap());
    for (section, name, values, meaning) in [
        ("DEFAULT", "periodic_interval", &["0", "-1"][..], "1s"),
        ("DEFAULT", "periodic_interval", &["", "+1_0", "' 10 '"], "10s"),
        ("DEFAULT", "periodic_interval", &["99999999999999999999999"], "315360000s"),
        ("DEFAULT", "rpc_response_timeout", &["", "0", "-1"], "60s"),
        ("DEFAULT", "control_exchange", &[""], "\"\""),
        ("DEFAULT", "ovs_integration_bridge", &[""], "\"br-int\""),
        ("agent", "report_interval", &["", "0", "0.0"], "0ns"),
        ("agent", "report_interval", &["-1", "1e0"], "1s"),
        ("agent", "report_interval", &["inf"], "315360000s"),
        ("agent", "check_child_processes_interval", &["", "0"], "0ns"),
        ("agent", "check_child_processes_interval", &["-1"], "1s"),
        ("agent", "availability_zone", &[""], "\"nova\""),
        ("ovs", "ovsdb_timeout", &["", "0", "-1"], "10s"),
        (RABBIT, "heartbeat_timeout_threshold", &["0", "-1"], "0ns"),
        (RABBIT, "rabbit_retry_interval", &["0", "-1"], "50ms"),
        (RABBIT, "rabbit_interval_max", &["0", "-1"], "0ns"),
        (RABBIT, "rabbit_transient_queues_ttl", &["0"], "0ns"),
        (RABBIT, "rabbit_quorum_delivery_limit", &["-1"], "-1"),
        (RABBIT, "rabbit_quorum_delivery_limit", &[""], "0"),
        (RABBIT, "rabbit_quorum_max_memory_length", &["-1"], "-1"),
        (RABBIT, "rabbit_quorum_max_memory_bytes", &["8_589_934_592"], "8589934592"),
        ("service_auth", "region", &[""], "\"\""),
        ("service_auth", "auth_version", &["2", "2.0", "v2.0"], "V2"),
    ] {
        for value in values {
            let settings = read(section, name, value);
            let has = |end| settings.contains(&format!(" {name}: {meaning}{end}"));
            assert!(has(",") || has(" }"), "{name} = {value}: {settings}");
        }
    }
}

#[test]
fn every_option_may_be_left_empty() {
    for Spec { section, name, .. } in OPTIONS {
        Settings::parse(&format!("[{section}]\n{name} =")).unwrap();
    }
}

#[test]
fn an_error_names_the_place_and_the_cause() {
    for (text, expected) in [
        ("host = a", "test.conf:1: an option must follow a section"),
        ("[DEFAULT\n", "test.conf:1: a section's line must end"),
        ("[\0D\0", "test.conf:1: this is not UTF-8"),
        ("[DEFAULT]\n\ndebug = maybe", "test.conf:3: [DEFAULT] debug: expected true or false, found \"maybe\""),
        ("[DEFAULT]\nresync_interval = 0", "resync_interval: expected a number from 0.05"),
        ("[DEFAULT]\nperiodic_interval = nan", "periodic_interval: expected a number"),
        ("[DEFAULT]\nhost = a\n debug = true", "test.conf:2: [DEFAULT] host: an indented line below"),
        ("[DEFAULT]\nhost = $state_path\nstate_path = $host", "host: its `$` references form a cycle"),
        ("[DEFAULT]\ninterface_driver = ivs", "expected linuxbridge or openvswitch"),
        ("[ovs]\novsdb_connection = ssl:192.0.2.1:6640", "expected tcp:HOST:PORT or unix:PATH"),
        ("[haproxy]\nuid_range = 0-100", "expected FIRST-LAST"),
        ("[haproxy]\nmemory_limit = 512", "expected a size of 1M or more"),
    ] {
        assert!(error(text).contains(expected), "{text:?} gave {:?}", error(text));
    }
}

#[test]
fn seconds_may_be_written_with_units() {
    let text = "[DEFAULT]\nperiodic_interval = 500ms\nresync_interval = 1h30m\n[agent]\nreport_interval = 0s\n\
                [haproxy]\nmax_draining_time = 2 days\n[keepalived]\nadvert_interval = 250ms";
    let Settings { agent, haproxy, keepalived, .. } = Settings::parse(text).unwrap();
    let read = [agent.periodic_interval, agent.resync_interval, agent.report_interval, keepalived.advert_interval];
    assert_eq!(read.map(|it| it.as_millis()), [500, 5_400_000, 0, 250]);
    assert_eq!(haproxy.max_draining_time.unwrap().as_secs(), 172_800);
    for bad in ["1 month", "1y", "-5s", "5s ago", "1:30:00", "s", "5 apples"] {
        assert!(error(&format!("[DEFAULT]\nperiodic_interval = {bad}")).contains("such as 500ms"), "{bad}");
    }
}

#[test]
fn a_missing_or_endless_file_is_refused() {
    let load = |path: &str| Settings::load(&Flags { config: vec![path.into()], ..Flags::default() }, Mode::Neutron);
    assert_eq!(load("/nonexistent.conf").unwrap_err().to_string(), "cannot read /nonexistent.conf");
    assert_eq!(load("/dev/zero").unwrap_err().to_string(), "/dev/zero is larger than 4 MiB");
}

#[test]
fn a_password_reaches_no_message() {
    let url = "[DEFAULT]\ntransport_url = rabbit://u:hunter2@broker/";
    let said = [
        error("[DEFAULT]\ntransport_url = rabbit://u:a$hunter2@broker/"),
        error("[service_auth]\nadmin_password hunter2"),
        format!("{:?}", Settings::parse(&format!("{url}\n[service_auth]\nadmin_password = hunter2")).unwrap()),
    ];
    assert!(said.iter().all(|text| !text.contains("hunter2")), "{said:?}");
}

#[test]
fn misspelt_misplaced_and_unhonoured_options_are_named() {
    let text = "[DEFAULT]\nperiodic_intervall = 1\nreport_interval = 1\n[haprxy]\nthreads = 1\n\
                [haproxy]\ncolour = red\njinja_config_template = /mine.j2";
    assert_eq!(
        warnings(text),
        [
            "test.conf:8: [haproxy] jinja_config_template is ignored: put your additions in [haproxy] template_dir",
            "test.conf:2: [default] periodic_intervall is unknown; did you mean [DEFAULT] periodic_interval?",
            "test.conf:3: [default] report_interval is unknown; did you mean [agent] report_interval?",
            "test.conf:5: [haprxy] threads is unknown; did you mean [haproxy] threads?",
            "test.conf:7: [haproxy] colour is unknown",
        ]
    );
}

#[test]
fn a_comment_after_a_value_is_part_of_it_as_in_oslo_but_not_in_silence() {
    let settings = Settings::parse("[DEFAULT]\ncontrol_exchange = a # why").unwrap();
    assert_eq!(settings.messaging.control_exchange, "a # why");
    assert!(settings.warnings[0].starts_with("test.conf:2: [DEFAULT] control_exchange goes on to the end of the line"));
}

#[test]
fn other_services_options_pass_in_silence() {
    let text = "[DEFAULT]\nbind_host = a\nuse_syslog = False\nauth_url = a\nrpc_workers = 1\n\
                device_driver = neutron_lbaas.drivers.haproxy.namespace_driver.HaproxyNSDriver\n\
                [agent]\nroot_helper = sudo\n[nova]\nregion_name = a\n[oslo_messaging_notifications]\ntransport_url = a";
    assert_eq!(warnings(text), [""; 0]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_quoted_and_escaped_value_reads_back(value in "[^\0\r\n\\\\\u{fffd}]{1,40}") {
        let text = format!("[service_auth]\nadmin_password = \"{}\"", value.replace('$', "$$"));
        let password = Settings::parse(&text).unwrap().service_auth.admin_password.unwrap();
        prop_assert_eq!(password.expose(), value);
    }

    #[test]
    fn any_text_gives_settings_or_an_error_with_a_place(
        spec in prop::sample::select(OPTIONS.iter().map(|spec| (spec.section, spec.name)).collect::<Vec<_>>()),
        tail in r#"(\PC|[-\n \t\[\]=:"$\{\}\\.0-9eG]|host|state_path){0,20}"#,
    ) {
        if let Err(error) = Settings::parse(&format!("[{}]\n{} = {tail}", spec.0, spec.1)) {
            prop_assert!(error.to_string().starts_with("test.conf:"), "{}", error);
        }
    }
}

/// The options of each section, in the table's order.
fn sections() -> Vec<Vec<&'static Spec>> {
    let mut sections: Vec<Vec<&Spec>> = Vec::new();
    for spec in OPTIONS {
        match sections.iter_mut().find(|section| section[0].section == spec.section) {
            Some(section) => section.push(spec),
            None => sections.push(vec![spec]),
        }
    }
    sections
}

/// Checks what follows `marker` in one of the project's files, or rewrites it if UPDATE_DOCS is set.
fn assert_generated(file: &str, marker: &str, generated: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(file);
    let present = fs::read_to_string(&path).unwrap();
    let expected = format!("{}{marker}{generated}", present.split_once(marker).unwrap().0);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, expected).unwrap();
    } else {
        assert!(present == expected, "{file} is out of date: run `UPDATE_DOCS=1 cargo nextest run settings`");
    }
}

#[test]
fn the_sample_has_every_option() {
    let mut sample = String::new();
    for section in sections() {
        sample += &format!("\n[{}]\n", section[0].section);
        for Spec { name, default, help, .. } in section {
            sample += &format!(
                "\n{}{}\n",
                help.iter().map(|line| format!("#{line}\n")).collect::<String>(),
                format!("#{name} = {default}").trim_end()
            );
        }
    }
    assert_generated("config/agent.conf", "with its default.\n", &sample);

    let uncommented = sample.replace("\n# ", "\n; ").replace("\n#", "\n");
    assert_eq!(format!("{:?}", Settings::parse(&uncommented).unwrap()), format!("{:?}", Settings::parse("").unwrap()));
}

#[test]
fn the_reference_has_every_option() {
    let mut reference = String::new();
    for section in sections() {
        reference += &format!("\n### [{}]\n\n| Option | Default | Meaning |\n|---|---|---|\n", section[0].section);
        for Spec { name, default, help, .. } in section {
            let default = if default.is_empty() { String::new() } else { format!("`{default}`") };
            reference += &format!("| `{name}` | {default} |{} |\n", help.concat());
        }
    }
    reference += "\n## Options that have no effect\n\nEach gets a warning, unless it asks for what happens anyway.\n\n";
    reference += "| Option | Instead |\n|---|---|\n";
    for (section, name, _, instead) in advice::UNHONOURED {
        reference += &format!("| `[{section}] {name}` | {instead} |\n");
    }
    assert_generated("docs/configuration.md", "\n## Options\n", &reference);
}
