//! Tests of the requests that the gateway reads.

use ax_core::egress::Verdict;
use ax_gateway::ReviewDecision;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::fixture::{Rig, SECRET, has, output, until};

tests![
    a_credential_goes_to_its_own_host_and_never_comes_back,
    a_websocket_carries_the_credential_and_hides_its_echo,
    a_server_that_the_host_does_not_trust_gets_no_request,
    methods_and_paths_are_matched_on_each_request_of_a_connection,
    a_held_request_is_sent_only_once_it_is_let_go,
    a_request_too_long_to_review_is_refused_or_passes_as_unread,
    a_recorded_answer_can_be_given_again_without_the_server,
];

fn with_credential() -> Value {
    let header = json!({"name": "Authorization", "prefix": "Bearer ", "secretKeyRef": {"name": "a", "key": "b"}});
    json!([{"host": "a.site.test", "headers": [header]}, {"host": "b.site.test", "methods": ["GET"]}])
}

async fn a_credential_goes_to_its_own_host_and_never_comes_back() {
    let rig = Rig::new(with_credential()).await;
    let python = "python3 -c 'import ssl, sys, urllib.request as u; c = ssl.create_default_context(); \
                  c.verify_flags |= ssl.VERIFY_X509_STRICT; r = u.urlopen(sys.argv[1], context=c); print(r.headers, r.read())'";
    let node = "node -e 'fetch(process.argv[1]).then(async r => console.log([...r.headers], await r.text()))'";
    for client in ["curl -isS --compressed -H 'Authorization: mine'", python, node] {
        let seen = rig.sh(&format!("{client} https://$A/echo")).await;
        assert_eq!(seen.matches("Bearer ************").count(), 2, "{seen}");
        let headers = rig.site.visits().pop().unwrap().headers;
        assert_eq!(headers.get_all("authorization").iter().collect::<Vec<_>>(), [&format!("Bearer {SECRET}")]);
        assert_eq!(headers["accept-encoding"], "identity");
    }
    let undecodable = rig.sh("curl -s https://$A/gzip; echo failed with $?").await;
    assert!(undecodable.starts_with("failed with") && !undecodable.ends_with(" 0"), "{undecodable}");
    assert_eq!(rig.sh("curl -sS https://$B/echo").await, "");
    has(&rig.sh("curl -sS -H \"Host: $B\" https://$A/echo").await, "asked it for b.site.test");
}

async fn a_websocket_carries_the_credential_and_hides_its_echo() {
    let rig = Rig::new(with_credential()).await;
    let program = "
s = ssl.create_default_context().wrap_socket(socket.create_connection(os.environ['A'].split(':')), server_hostname='a.site.test')
s.sendall(b'GET /socket HTTP/1.1\\r\\nHost: a.site.test\\r\\nConnection: Upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\n')
f = s.makefile('rb')
while f.readline().strip(): pass
print(f.read(f.read(2)[1]))
s.sendall(b'\\x81\\x03yes')
print(f.read(5)[2:])";
    assert_eq!(rig.python(program).await, "b'Bearer ************'\nb'yes'");
}

async fn a_server_that_the_host_does_not_trust_gets_no_request() {
    let rig = Rig::with(with_credential(), |settings| settings.roots.clear()).await;
    has(&rig.sh("curl -sS https://$A/").await, "invalid peer certificate");
    assert_eq!((rig.site.lines().len(), rig.decided(Verdict::Failed).len()), (0, 1));
}

async fn methods_and_paths_are_matched_on_each_request_of_a_connection() {
    let rig = Rig::new(json!([{"host": "a.site.test", "methods": ["GET"], "paths": ["/repos/acme/*"]}])).await;
    let paths = ["/repos//x/../%61cme/a?q=/../", "/repos/acme/../evil", "/repos/acme/..%2fevil", "/repos/acme/b"];
    let urls = paths.map(|path| format!("-o /dev/null \"https://$A{path}\"")).join(" ");
    let curl = "curl -s --path-as-is -w '%{http_code} ' -H 'X-HTTP-Method-Override: DELETE'";
    assert_eq!(rig.sh(&format!("{curl} {urls}")).await, "200 403 403 200");
    has(&rig.sh("curl -s -X DELETE https://$A/repos/acme/a").await, "methods: [DELETE]");
    has(
        &rig.python("s = socket.create_connection(os.environ['A'].split(':')); s.send(b'x'); s.recv(1)").await,
        "Reset",
    );
    assert_eq!(rig.site.lines(), ["GET /repos/acme/a?q=/../", "GET /repos/acme/b"]);
    assert!(!rig.site.visits()[0].headers.contains_key("x-http-method-override"));
    assert_eq!(rig.site.connections(), 1);
}

async fn a_held_request_is_sent_only_once_it_is_let_go() {
    let rig = Rig::new(json!([{"host": "a.site.test", "approval": "required"}])).await;
    let client = rig.spawn(&["sh", "-c", "printf 'pay\\033[2J' | curl -sS --data-binary @- https://$A/pay"]).await;
    let review = until(|| rig.script().reviews.pop()).await;
    assert_eq!(review.description(), format!("POST https://a.site.test:{}/pay pay\\u{{1b}}[2J", rig.site.port));
    assert_eq!(rig.site.connections(), 0);
    rig.script().rulings.extend([ReviewDecision::Send, ReviewDecision::Deny("not today".into())]);
    assert_eq!(output(client).await, "hello");
    has(&rig.sh("curl -s -w '%{http_code}' -d more https://$A/pay").await, "not today\n403");
    assert_ne!(rig.script().reviews[0].digest(), review.digest());
    assert_eq!(rig.site.visits().into_iter().map(|visit| visit.body).collect::<Vec<_>>(), [b"pay\x1b[2J"]);
}

async fn a_request_too_long_to_review_is_refused_or_passes_as_unread() {
    let rig = Rig::new(json!([{"host": "a.site.test", "approval": "required"}, {"host": "b.site.test"}])).await;
    rig.script().reviews_all = true;
    rig.sh("head -c 17000000 /dev/zero > big; curl -s -T big http://$A/").await;
    has(&rig.decided(Verdict::Denied)[0].reason, "16 MiB");
    assert_eq!(rig.sh("curl -sS -T big http://$B/").await, "hello");
    assert_eq!(rig.site.visits().iter().map(|visit| visit.body.len()).collect::<Vec<_>>(), [17_000_000]);
}

async fn a_recorded_answer_can_be_given_again_without_the_server() {
    let rig = Rig::new(with_credential()).await;
    rig.script().reviews_all = true;
    for (path, expected) in [("echo", "Bearer ************"), ("plain", "hello")] {
        let (recorder, mut recorded) = oneshot::channel();
        rig.script()
            .rulings
            .push_back(ReviewDecision::Record(Box::new(|answer| Box::pin(async { recorder.send(answer).unwrap() }))));
        let post = format!("curl -sS -d x https://$A/{path}");
        assert_eq!(rig.sh(&post).await, expected);
        rig.script().rulings.push_back(ReviewDecision::Answer(recorded.try_recv().unwrap()));
        assert_eq!(rig.sh(&post).await, expected);
    }
    assert_eq!(rig.site.lines(), ["POST /echo", "POST /plain"]);
}
