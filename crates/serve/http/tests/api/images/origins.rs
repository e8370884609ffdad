//! Every URL here leads to a server or a folder that its test has made.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::*;

struct Site {
    host: String,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Site {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let site = Self { host: listener.local_addr().unwrap().to_string(), asked: Arc::default() };
        let asked = site.asked.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let head = Vec::from_iter(
                    BufReader::new(&stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()),
                );
                let path = head[0].split(' ').nth(1).unwrap().to_owned();
                asked.lock().unwrap().push(path.clone());
                Self::answer(&path, &mut stream).ok();
            }
        });
        site
    }

    fn answer(path: &str, out: &mut impl Write) -> std::io::Result<()> {
        let png = file("plain.png");
        let mut head = |status: &str, header: &str| write!(out, "HTTP/1.1 {status}\r\n{header}\r\n\r\n");
        match path.split_once("?to=").unwrap_or((path, "")) {
            ("/a%20cat.png", _) => head("200 OK", &format!("Content-Length: {}", png.len())).and(out.write_all(&png)),
            ("/unmeasured", _) => head("200 OK", "Connection: close").and(out.write_all(&png)),
            ("/moved", target) => head("302 Found", &format!("Location: {target}")),
            ("/loop", _) => head("302 Found", "Location: loop"),
            ("/cut", _) => head("200 OK", "Content-Length: 9999").and(out.write_all(&png)),
            ("/huge", _) => head("200 OK", "Content-Length: 99999999999"),
            ("/endless" | "/slow", _) => {
                head("200 OK", "Connection: close")?;
                loop {
                    out.write_all(&[0; 4096])?;
                    std::thread::sleep(Duration::from_millis(if path == "/slow" { 100 } else { 0 }));
                }
            }
            _ => head("404 Not Found", "Content-Length: 0"),
        }
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.host)
    }

    fn allowed(&self) -> MediaAccess {
        MediaAccess::new(std::slice::from_ref(&self.host), None).unwrap()
    }
}

fn digest(server: &Server, url: &str) -> [u8; 32] {
    served(server, CHAT, &asking([part(url)])).images[0].digest
}

fn assert_refused(server: &Server, url: &str, expected: &str) {
    let refusal = refusal(server, &asking([part(url)]));
    assert!(refusal.starts_with("400 `messages[0].content[0]`") && refusal.contains(expected), "{url}: {refusal}");
}

#[test]
fn by_default_nothing_is_fetched_or_opened() {
    let (server, site, folder) = (server(), Site::start(), tempfile::tempdir().unwrap());
    std::fs::write(folder.path().join("a.png"), file("plain.png")).unwrap();
    assert_refused(&server, &site.url("/a%20cat.png"), "needs --allowed-media-domains");
    assert_refused(&server, &format!("file://{}/a.png", folder.path().display()), "needs --allowed-local-media-path");
    assert!(site.asked.lock().unwrap().is_empty());
}

#[test]
fn only_allowed_hosts_are_asked_and_each_redirect_is_checked() {
    let (site, other) = (Site::start(), Site::start());
    let server = start(site.allowed(), Caps::DEFAULT);
    let expected = digest(&server, &data_url(&file("plain.png")));
    for path in ["/a cat.png", "/a%20cat.png#top", "/unmeasured", "/moved?to=/unmeasured"] {
        assert_eq!(digest(&server, &site.url(path)), expected, "{path}");
    }
    let elsewhere = [
        other.url("/unmeasured"),
        format!("http://{}@{}/unmeasured", site.host, other.host),
        site.url(&format!("/moved?to={}", other.url("/unmeasured"))),
        site.url(&format!("/moved?to=/moved?to=//{}/unmeasured", other.host)),
    ];
    for url in elsewhere {
        assert_refused(&server, &url, &format!("leads to {}, which --allowed-media-domains lacks", other.host));
    }
    assert!(other.asked.lock().unwrap().is_empty());
    for (path, expected) in [
        ("/nothing", "it answered 404"),
        ("/loop", "redirects more than 5 times"),
        ("/cut", "could not be read"),
        ("/huge", "over the 786432 bytes allowed"),
        ("/endless", "over the 786432 bytes allowed"),
    ] {
        assert_refused(&server, &site.url(path), expected);
    }
}

#[test]
fn a_slow_host_runs_out_of_time() {
    let site = Site::start();
    let server = start(site.allowed(), Caps { client_time: Duration::from_secs(1), ..Caps::DEFAULT });
    assert_refused(&server, &site.url("/slow"), "did not answer in time");
}

#[test]
fn only_regular_files_inside_the_folder_are_read() {
    let root = tempfile::tempdir().unwrap();
    let at = |name: &str| root.path().join(name);
    for folder in ["in", "in/sub", "inner"] {
        std::fs::create_dir(at(folder)).unwrap();
        std::fs::write(at(folder).join("a cat.png"), file("plain.png")).unwrap();
    }
    for (link, target) in
        [("alias", "in"), ("in/near", "in/sub/a cat.png"), ("in/far", "inner/a cat.png"), ("in/out", "inner")]
    {
        symlink(at(target), at(link)).unwrap();
    }
    assert!(std::process::Command::new("mkfifo").arg(at("in/pipe")).status().unwrap().success());
    std::fs::File::create(at("in/huge")).unwrap().set_len(1 << 30).unwrap();
    let server = start(MediaAccess::new(&[], Some(&at("alias"))).unwrap(), Caps::DEFAULT);
    let url = |name: &str| format!("file://{}", at(name).display());

    let expected = digest(&server, &data_url(&file("plain.png")));
    for name in ["in/a cat.png", "in/sub/a%20cat.png", "alias/a cat.png", "in/near"] {
        assert_eq!(digest(&server, &url(name)), expected, "{name}");
    }
    let outside =
        ["inner/a cat.png", "in/../inner/a cat.png", "in/%2e%2e%2finner/a cat.png", "in/far", "in/out/a cat.png"];
    for name in outside.into_iter().chain(["in/pipe", "in/sub", "in/absent", "in/a cat.png%00"]) {
        assert_refused(&server, &url(name), "is no regular file inside --allowed-local-media-path");
    }
    assert_refused(&server, &url("in/huge"), "over the 786432 bytes allowed");
    assert!(MediaAccess::new(&[], Some(&at("in/near"))).unwrap_err().starts_with("--allowed-local-media-path"));
}
