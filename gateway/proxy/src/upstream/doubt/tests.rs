use tokio::time::advance;

use super::*;

const PAUSE: Duration = Duration::from_millis(300);

fn busy() -> Finding {
    Finding::Busy("no".into())
}

/// Five calls end with `code`, and after the usual pause a question goes so. Tells whether JSON is then stopped.
async fn stops_after(doubt: &mut Doubt, code: Code, finding: Finding) -> bool {
    (0..5).for_each(|_| doubt.call_ended(code));
    advance(PAUSE).await;
    doubt.take_in(finding);
    doubt.cause().is_some()
}

#[tokio::test(start_paused = true)]
async fn reflection_that_is_only_busy_stops_json_unless_calls_find_it_busy_too() {
    for (code, first_stop) in [(Code::Ok, Some(7)), (Code::InvalidArgument, Some(7)), (Code::Unavailable, None)] {
        let (mut doubt, mut stops) = (Doubt::default(), vec![]);
        for _ in 0..100 {
            stops.push(stops_after(&mut doubt, code, busy()).await);
        }
        assert_eq!(stops.iter().position(|is_stopped| *is_stopped), first_stop, "{code:?}");
        assert!(!stops_after(&mut doubt, Code::Ok, Finding::Answered).await);
        let rate = if first_stop.is_some() { Rate::Slow } else { Rate::Usual };
        assert_eq!(doubt.pace(), Pace { rate, is_in_turn: true });
    }
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_on_questions_does_not_stop_json() {
    let mut doubt = Doubt::default();
    for question in 0..10_000 {
        let finding = match question % 4 {
            // The limit runs out between the two tries.
            0 if question % 40 == 0 => Finding::AnsweredAfter(Code::ResourceExhausted),
            0 => Finding::Answered,
            _ => busy(),
        };
        assert!(!stops_after(&mut doubt, Code::Ok, finding).await, "{question}");
    }
}

#[tokio::test(start_paused = true)]
async fn two_overdue_questions_stop_json_unless_one_has_lately_been_answered() {
    let mut doubt = Doubt::default();
    let first = doubt.count_overdue();
    assert_eq!((doubt.cause(), doubt.is_over()), (None, false));
    let second = doubt.count_overdue();
    assert_eq!(doubt.cause(), Some(TIMED_OUT));
    doubt.take_in(Finding::AnsweredLate);
    assert_eq!(doubt.cause(), None);
    advance(SLOW_FOR).await;
    assert_eq!(doubt.cause(), Some(TIMED_OUT));
    drop((first, second));
    assert!(doubt.is_over());
}

#[test]
fn questions_are_quick_only_while_they_bring_a_decision_nearer() {
    let mut doubt = Doubt::default();
    let is_quick_after = |finding| {
        doubt.take_in(finding);
        doubt.take_urgency()
    };
    use Finding::{Answered, Hung};
    let findings = [Answered, Hung, busy(), Hung, Hung, Hung, Answered];
    assert_eq!(findings.map(is_quick_after), [false, true, false, true, false, false, true]);
}
