use std::time::Duration;

use tokio::time::advance;

use super::*;

const PAUSE: Duration = Duration::from_millis(300);

fn busy() -> Finding {
    Finding::Busy(Code::ResourceExhausted, "no".into())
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
        (0..CALLS_PER_QUESTION).for_each(|_| doubt.call_ended(Code::Ok));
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
    advance(Duration::from_secs(60)).await;
    assert_eq!(doubt.cause(), Some(TIMED_OUT));
    drop((first, second));
    assert!(doubt.is_over());
}

#[tokio::test(start_paused = true)]
async fn overdue_questions_stop_no_json_while_calls_hang_too() {
    let mut doubt = Doubt::default();
    let (frozen, quick) = (doubt.call_sent(), doubt.call_sent());
    doubt.call_answered(quick);
    advance(OVERDUE * 2).await;
    let _overdue = [doubt.count_overdue(), doubt.count_overdue()];
    assert_eq!(doubt.cause(), None);
    doubt.call_answered(frozen);
    assert_eq!(doubt.cause(), Some(TIMED_OUT));
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_hangs_ends_a_stop_and_the_next_is_wanted_before_it_is_forgotten() {
    let mut doubt = Doubt::default();
    assert!(!doubt.wants_probes());
    let _overdue = [doubt.count_overdue(), doubt.count_overdue()];
    let answered = doubt.call_sent();
    doubt.probe_answered(answered);
    for (seconds, is_sent, is_stopped, is_wanted) in
        [(2, false, true, true), (1, true, false, false), (6, false, false, true), (6, false, true, true)]
    {
        is_sent.then(|| doubt.call_sent());
        advance(Duration::from_secs(seconds)).await;
        assert_eq!((doubt.wants_probes(), doubt.cause().is_some()), (is_wanted, is_stopped), "{seconds} s");
    }
}

#[tokio::test(start_paused = true)]
async fn a_question_is_overdue_once_a_later_call_has_been_twice_as_quick() {
    for (takes, is_overdue) in [(1, true), (2900, true), (3100, false)] {
        let (mut doubt, asked) = (Doubt::default(), Instant::now());
        advance(PAUSE).await;
        let sent = doubt.call_sent();
        advance(Duration::from_millis(takes)).await;
        doubt.call_answered(sent);
        assert!(!doubt.is_overdue(asked));
        tokio::time::sleep_until(asked + OVERDUE * 6).await;
        assert_eq!((doubt.is_overdue(asked), doubt.is_overdue(sent)), (is_overdue, false), "{takes} ms");
    }
}

/// A share of the questions fails so, and a share of the calls alike. Counts the rounds before JSON stops for good.
async fn rounds_to_stop(failure: fn() -> Finding, alike: Option<Code>, [of_questions, of_calls]: [f64; 2]) -> usize {
    let (mut doubt, mut random, mut stops) = (Doubt::default(), fastrand::Rng::with_seed(1), vec![]);
    for _ in 0..ROUNDS {
        for _ in 0..if doubt.cause().is_none() { 5 } else { 0 } {
            let sent = doubt.call_sent();
            if let Some(code) = if random.f64() < of_calls { alike } else { Some(Code::Ok) } {
                doubt.call_answered(sent);
                doubt.call_ended(code);
            }
        }
        advance(PAUSE).await;
        // A question takes nearly as long as a call to show that it hangs.
        let fails = random.f64() < of_questions && (alike.is_some() || stops.len() > 33);
        doubt.take_in(if fails { failure() } else { Finding::Answered });
        stops.push(doubt.cause().is_some());
    }
    stops.iter().rposition(|is_stopped| !is_stopped).unwrap() + 1
}

const ROUNDS: usize = 2000;

#[tokio::test(start_paused = true)]
async fn errors_and_hangs_stop_json_for_good_only_if_calls_are_spared_them() {
    let error: fn() -> Finding = || Finding::Failed(Code::Internal, "no".into());
    for (failure, alike) in [(error, Some(Code::Internal)), (|| Finding::Hung, None)] {
        for share in [0.05, 0.1, 0.33, 0.5] {
            assert_eq!(rounds_to_stop(failure, alike, [share, share]).await, ROUNDS, "{alike:?} at {share}");
            assert!(rounds_to_stop(failure, alike, [share, 0.0]).await < 500, "{alike:?} at {share}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn questions_are_few_under_a_limit_that_calls_share_and_not_after_a_restart() {
    for (code, apart, rate) in [
        (Code::ResourceExhausted, 0, Rate::Slow),
        (Code::Unavailable, 5, Rate::Usual),
        (Code::Unavailable, 40, Rate::Slow),
        (Code::Unavailable, 700, Rate::Usual),
    ] {
        let mut doubt = Doubt::default();
        for _ in 0..2 {
            advance(Duration::from_secs(apart)).await;
            doubt.call_ended(code);
            doubt.take_in(Finding::Busy(code, "no".into()));
            assert_eq!(doubt.pace().rate, Rate::Usual);
            doubt.take_in(Finding::Answered);
        }
        assert_eq!(doubt.pace().rate, rate, "{code:?}, {apart} s apart");
    }
}

#[tokio::test]
async fn questions_are_quick_only_while_they_bring_a_decision_nearer() {
    let mut doubt = Doubt::default();
    let mut is_quick_after = |finding| {
        doubt.take_in(finding);
        doubt.take_urgency()
    };
    assert_eq!([Finding::Answered, busy()].map(&mut is_quick_after), [false; 2]);
    let denials = [(); 9].map(|()| Finding::Failed(Code::PermissionDenied, "no".into())).map(&mut is_quick_after);
    assert_eq!((&denials[..8], denials[8]), (&[true; 8][..], false));
    assert!(is_quick_after(Finding::Answered));
}
