use super::{Match, Recording};
use crate::Timestamp;
use crate::event::JobEvent::Started;
use crate::event::TaskEvent::{ModelAnswered, ModelRequested, ReplayDiverged, Replayed};
use crate::event::{Entry, Event, Files, Reason};
use crate::id::Seq;
use crate::replay::{ModelAnswer, Reply, Request};

#[derive(Default)]
struct Log(Recording, u64);

fn request(text: &str) -> Request {
    Request::to_model("POST", "/responses", "", "m", text.as_bytes())
}

impl Log {
    fn add(&mut self, event: Event) -> Seq {
        self.1 += 1;
        self.0.apply(
            &Entry { by: None, seq: Seq(self.1), time: Timestamp::UNIX_EPOCH, event },
            true,
            &mut Files::new(),
        );
        Seq(self.1)
    }

    fn ask(&mut self, text: &str) -> Seq {
        self.add(Event::Task(ModelRequested { request: request(text).into(), body: Vec::new() }))
    }

    fn answer(&mut self, request: Seq, status: u16) {
        let reply = Reply::new(status, Vec::new(), b"");
        self.add(Event::Task(ModelAnswered(ModelAnswer { request, reply, ..ModelAnswer::default() }.into())));
    }

    /// Starts an attempt that makes one call after another, and returns those that went to the model.
    fn attempt(&mut self, texts: &str) -> String {
        self.add(Event::Job(Started));
        let mut paid = String::new();
        for text in texts.split(' ') {
            match self.0.find(&self.0, &request(text)) {
                Match::Answer { request, .. } => drop(self.add(Event::Task(Replayed { request, model: "m".into() }))),
                found => {
                    if let Match::Differs { expected } = found {
                        self.add(Event::Task(ReplayDiverged { expected: Some(expected), difference: text.into() }));
                    }
                    let asked = self.ask(text);
                    self.answer(asked, 200);
                    paid += text;
                }
            }
        }
        paid
    }
}

#[test]
fn each_answer_is_used_once_and_none_after_the_first_difference() {
    let mut log = Log::default();
    assert_eq!(log.attempt("a a b c"), "aabc");
    assert_eq!((log.attempt("a a b c a"), log.0.has_diverged()), ("a".into(), false));
    assert_eq!((log.attempt("a a x c"), log.0.has_diverged()), ("xc".into(), true));
    assert_eq!(log.attempt("a a x c d"), "d");
    log.add(Event::waiting(Reason::BackOff, ""));
    assert_eq!(log.attempt("a"), "a");
}

#[test]
fn concurrent_calls_match_in_any_order_and_a_passing_failure_is_not_replayed() {
    let mut log = Log::default();
    log.add(Event::Job(Started));
    let [a, b, c, _] = ["a", "b", "c", "d"].map(|text| log.ask(text));
    [(b, 200), (a, 200), (c, 429)].into_iter().for_each(|(request, status)| log.answer(request, status));
    assert_eq!((log.attempt("d c b a"), log.0.has_diverged()), ("dc".into(), false));
    assert_eq!(log.attempt("x a b c d"), "x");
}
