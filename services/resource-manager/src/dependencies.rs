//! Refuses dependencies that could never be met.

use std::collections::HashMap;

use tidegate_proto::tasks::v1::TaskSpec;

use tidegate_rpc::{Reason, Refusal};

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Unseen,
    OnPath,
    Sound,
}

/// `positions` has the place of each named spec. The search keeps its own stack, since a chain can be very long.
pub(crate) fn check(specs: &[TaskSpec], positions: &HashMap<&str, usize>) -> Result<(), Refusal> {
    let mut marks = vec![Mark::Unseen; specs.len()];
    let mut path = Vec::new();
    for root in 0..specs.len() {
        if marks[root] == Mark::Unseen {
            marks[root] = Mark::OnPath;
            path.push((root, specs[root].depends_on.iter()));
        }
        while let Some((position, needs)) = path.last_mut() {
            let Some(name) = needs.next() else {
                marks[*position] = Mark::Sound;
                path.pop();
                continue;
            };
            let Some(&needed) = positions.get(name.as_str()) else {
                let message = format!("tasks[{position}] depends on {name:?}, but no task of this job has that name");
                return Err(Reason::DependencyUnknown.refusal(message));
            };
            match marks[needed] {
                Mark::Sound => {}
                Mark::Unseen => {
                    marks[needed] = Mark::OnPath;
                    path.push((needed, specs[needed].depends_on.iter()));
                }
                Mark::OnPath => {
                    let cycle = path.iter().map(|(position, _)| *position).skip_while(|position| *position != needed);
                    let names: Vec<_> = cycle.chain([needed]).map(|position| specs[position].name.as_str()).collect();
                    let message = format!("tasks depend on each other in a cycle, {}; break it", names.join(" -> "));
                    return Err(Reason::DependencyCycle.refusal(message));
                }
            }
        }
    }
    Ok(())
}
