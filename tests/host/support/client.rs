//! HTTP, TCP and UDP clients that run on a machine.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use super::{Machine, PATIENCE};

/// The first line and the headers of a request or a reply.
#[derive(Clone, Debug)]
pub struct Head(pub String);

impl Head {
    pub fn read(reader: &mut impl BufRead) -> io::Result<Self> {
        let mut text = String::new();
        while !text.ends_with("\r\n\r\n") {
            if reader.read_line(&mut text)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(Self(text))
    }

    /// A word of the first line.
    pub fn word(&self, index: usize) -> &str {
        self.0.lines().next().and_then(|line| line.split(' ').nth(index)).unwrap_or_default()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.0.lines().skip(1).filter_map(|line| line.split_once(':'));
        headers.find(|(other, _)| other.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    pub fn content_length(&self) -> Option<u64> {
        self.header("content-length")?.parse().ok()
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub head: Head,
    pub body: String,
}

impl Reply {
    /// The member that answered, or "" if haproxy itself did.
    pub fn member(&self) -> &str {
        self.head.header("x-member").unwrap_or_default()
    }

    /// The request as the member saw it.
    pub fn request(&self) -> Head {
        Head(self.body.clone())
    }
}

/// A TCP connection that can stay open across a change.
pub struct Connection(pub BufReader<TcpStream>);

impl Connection {
    /// Sends a GET with these headers, each `Name: value`, and leaves the connection open.
    pub fn get(&mut self, path: &str, headers: &[&str]) -> io::Result<Reply> {
        let mut request = format!("GET {path} HTTP/1.1\r\n");
        request.extend(headers.iter().map(|header| format!("{header}\r\n")));
        if Head(request.clone()).header("host").is_none() {
            request += &format!("Host: {}\r\n", self.0.get_ref().peer_addr()?);
        }
        self.0.get_mut().write_all(format!("{request}\r\n").as_bytes())?;

        let head = Head::read(&mut self.0)?;
        let mut body = String::new();
        (&mut self.0).take(head.content_length().unwrap_or(u64::MAX)).read_to_string(&mut body)?;
        Ok(Reply { status: head.word(1).parse().map_err(io::Error::other)?, head, body })
    }

    /// The next line. A TCP member's first is its name.
    pub fn read_line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match self.0.read_line(&mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line.trim_end().to_owned()),
        }
    }

    /// Sends a line and returns the next one.
    pub fn echo(&mut self, line: &str) -> io::Result<String> {
        self.0.get_mut().write_all(format!("{line}\n").as_bytes())?;
        self.read_line()
    }
}

/// Datagrams from one source port.
pub struct Flow(pub UdpSocket);

impl Flow {
    /// Sends a datagram and returns the name of the member that answers. An error means only "not within a second":
    /// ask inside `eventually` where an answer is due.
    pub fn ask(&self) -> io::Result<String> {
        let mut answer = [0; 2048];
        self.0.set_nonblocking(true)?;
        while self.0.recv(&mut answer).is_ok() {}
        self.0.set_nonblocking(false)?;

        self.0.send(b"who")?;
        let length = self.0.recv(&mut answer)?;
        Ok(String::from_utf8_lossy(&answer[..length]).into_owned())
    }
}

impl Machine {
    pub fn connect(&self, address: &str) -> io::Result<Connection> {
        let stream = self.run(|| TcpStream::connect_timeout(&address.parse().unwrap(), PATIENCE))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_nodelay(true)?;
        Ok(Connection(BufReader::new(stream)))
    }

    /// One request on a connection of its own.
    pub fn try_get(&self, address: &str, path: &str, headers: &[&str]) -> io::Result<Reply> {
        self.connect(address)?.get(path, &[headers, &["Connection: close"]].concat())
    }

    /// A request that must be answered, with any status.
    #[track_caller]
    pub fn get(&self, address: &str, path: &str) -> Reply {
        self.try_get(address, path, &[]).expect(address)
    }

    /// The sorted names of the members that answer so many requests, each of which must succeed.
    #[track_caller]
    pub fn members_answering(&self, address: &str, requests: usize) -> Vec<String> {
        let mut members = BTreeSet::new();
        for _ in 0..requests {
            let reply = self.get(address, "/");
            assert_eq!(reply.status, 200, "{reply:?}");
            members.insert(reply.member().to_owned());
        }
        members.into_iter().collect()
    }

    /// Waits until a request is answered by this member, as after a break in the network.
    #[track_caller]
    pub fn wait_for_member(&self, address: &str, member: &str) {
        let answering = || self.try_get(address, "/", &[]).ok().map(|reply| reply.member().to_owned());
        super::wait_for_eq(&format!("the member behind {address}"), answering, Some(member.to_owned()));
    }

    pub fn udp_flow(&self, address: &str) -> Flow {
        let address: SocketAddr = address.parse().unwrap();
        let socket = self.run(|| UdpSocket::bind(if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })).unwrap();
        socket.connect(address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        Flow(socket)
    }
}
