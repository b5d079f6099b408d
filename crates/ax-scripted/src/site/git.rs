//! Serves repositories with git's own HTTP backend, which is a CGI program.

use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use axum::body::Body;
use axum::http::Response;

use super::Visit;

pub(crate) fn respond(folder: &Path, visit: &Visit) -> axum::http::Result<Response<Body>> {
    let (method, target) = visit.line.split_once(" /git").expect("a request below /git");
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let mut input = tempfile::tempfile().expect("a temporary file");
    input.write_all(&visit.body).and_then(|()| input.rewind()).expect("room for the request");
    let mut git = Command::new("git");
    git.arg("http-backend").stdin(input).env("GIT_PROJECT_ROOT", folder).env("GIT_HTTP_EXPORT_ALL", "1");
    git.envs([("REQUEST_METHOD", method), ("PATH_INFO", path), ("QUERY_STRING", query)]);
    for (header, variable) in [
        ("content-type", "CONTENT_TYPE"),
        ("content-encoding", "HTTP_CONTENT_ENCODING"),
        ("git-protocol", "GIT_PROTOCOL"),
    ] {
        git.envs(visit.headers.get(header).and_then(|value| Some((variable, value.to_str().ok()?))));
    }
    let mut head = git.output().expect("git").stdout;
    let body = head.split_off(head.windows(4).position(|four| four == b"\r\n\r\n").expect("headers") + 4);
    let mut response = Response::builder();
    for (name, value) in String::from_utf8_lossy(&head).lines().filter_map(|line| line.split_once(": ")) {
        response = if name == "Status" { response.status(&value[..3]) } else { response.header(name, value) };
    }
    response.body(body.into())
}
