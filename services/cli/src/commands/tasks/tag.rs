//! Begins each line of a task's output with its item, as GNU parallel's `--tag` does.

use bytes::Bytes;
use tidegate_proto::tasks::v1::{OutputStream, Task};

pub(super) struct Tag {
    prefix: Vec<u8>,
    /// The streams that are in the middle of a line.
    open: Vec<OutputStream>,
}

impl Tag {
    pub(super) fn of(task: &Task) -> Self {
        let index = task.index.to_string();
        let name =
            [&task.input[..], task.name.as_bytes()].into_iter().find(|it| !it.is_empty()).unwrap_or(index.as_bytes());
        Self { prefix: [name, b"\t"].concat(), open: Vec::new() }
    }

    pub(super) fn apply(&mut self, stream: OutputStream, data: &[u8]) -> Bytes {
        let mut tagged = Vec::new();
        for line in data.split_inclusive(|byte| *byte == b'\n') {
            if self.open.extract_if(.., |open| *open == stream).count() == 0 {
                tagged.extend(&self.prefix);
            }
            tagged.extend(line);
            self.open.extend((!line.ends_with(b"\n")).then_some(stream));
        }
        tagged.into()
    }

    /// Ends the last lines, so that the next task's tag begins one.
    pub(super) fn finish(self) -> impl Iterator<Item = (OutputStream, Bytes)> {
        self.open.into_iter().map(|stream| (stream, Bytes::from_static(b"\n")))
    }
}
