//! Our stdout and stderr, shared between tasks' output, our own notices and a progress bar.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tidegate_proto::tasks::v1::{Job, OutputChunk, OutputStream, Task};

use super::once::{Once, Passed};
use super::redirect::Redirect;
use super::tag::Tag;
use super::words;
use crate::output::printable;

/// A quick job shows no bar at all.
pub(crate) const BAR_DELAY: Duration = Duration::from_millis(300);
const BAR: &str = "{bar:24.cyan/238} {pos}/{len}  {elapsed}  {wide_msg}";
const SPINNER: &str = "{spinner:.cyan} {elapsed}  {wide_msg}";

/// Collects output, and writes it in one go.
pub(crate) struct Console {
    notices: Notices,
    pending: Vec<(OutputStream, Bytes)>,
    /// Set while stdout is that of one task, whose attempts are printed as they run.
    once: Option<Once>,
    tag: Option<Tag>,
}

/// What may be shown at any moment: a line of our own, and the bar.
#[derive(Clone)]
pub(crate) struct Notices(Arc<Screen>);

struct Screen {
    bar: ProgressBar,
    began: Instant,
    /// A task's unfinished line is on stderr, or on the terminal that stderr shares.
    mid_line: AtomicBool,
    stdout_shares_screen: bool,
    redirect: Mutex<Redirect>,
}

impl Console {
    pub(crate) fn new() -> Self {
        let stdout_shares_screen = io::stdout().is_terminal() && io::stderr().is_terminal();
        let screen = Screen {
            bar: ProgressBar::hidden(),
            began: Instant::now(),
            mid_line: false.into(),
            stdout_shares_screen,
            redirect: Mutex::new(Redirect::of_stdout()),
        };
        Self { notices: Notices(Arc::new(screen)), pending: Vec::new(), once: None, tag: None }
    }

    pub(crate) fn notices(&self) -> Notices {
        self.notices.clone()
    }

    pub(crate) fn print(&mut self, chunks: impl IntoIterator<Item = OutputChunk>) {
        for chunk in chunks {
            match (chunk.stream(), &mut self.once) {
                (OutputStream::Stdout, Some(once)) => {
                    let passed = once.pass(chunk.data);
                    self.print_passed(passed);
                }
                (stream, _) => {
                    let tagged = self.tag.as_mut().map(|tag| tag.apply(stream, &chunk.data));
                    self.pending.push((stream, tagged.unwrap_or(chunk.data)));
                }
            }
        }
    }

    /// Says whose item is to begin each line from now on, if anyone's.
    pub(crate) fn tag_with(&mut self, task: Option<&Task>) {
        self.pending.extend(std::mem::replace(&mut self.tag, task.map(Tag::of)).into_iter().flat_map(Tag::finish));
    }

    /// Says that what is printed next is an attempt's output from its start, and is to stand in place of what came
    /// before. Returns whether an earlier attempt's stdout stays all the same.
    pub(crate) async fn begin_attempt(&mut self) -> io::Result<bool> {
        self.flush().await?;
        let (once, screen) = (self.once.get_or_insert_default(), &self.notices.0);
        if once.has_printed() && screen.redirect().take_back()? {
            *once = Once::default();
            screen.mid_line.fetch_and(!screen.redirect().has_stderr(), Ordering::Relaxed);
        }
        once.begin_attempt();
        Ok(once.has_printed())
    }

    /// Returns whether stdout holds nothing but the last attempt's.
    pub(crate) fn end_attempts(&mut self) -> bool {
        let Some(mut once) = self.once.take() else { return true };
        self.print_passed(once.stop_comparing());
        !once.is_mixed()
    }

    fn print_passed(&mut self, Passed { data, differs_from }: Passed) {
        if let Some(offset) = differs_from {
            let place = if offset == 0 { "its start".to_owned() } else { format!("byte {offset}") };
            self.say(&format!("this attempt's stdout differs from what was printed, and follows from {place}"));
        }
        self.pending.push((OutputStream::Stdout, data));
    }

    /// Adds a line of our own, in its place among the output.
    pub(crate) fn say(&mut self, text: &str) {
        self.pending.push((OutputStream::Unspecified, notice(text)));
    }

    /// Writes on another thread, so that Ctrl-C still works while a pipe is full.
    pub(crate) async fn flush(&mut self) -> io::Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let (notices, pending) = (self.notices(), std::mem::take(&mut self.pending));
        tokio::task::spawn_blocking(move || notices.0.write(&pending)).await?
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.notices.hide_progress();
    }
}

impl Notices {
    pub(crate) fn say(&self, text: &str) {
        let _ = self.0.write(&[(OutputStream::Unspecified, notice(text))]);
    }

    /// Shows how far a job is, if stderr is a terminal.
    pub(crate) fn show_progress(&self, job: &Job) {
        let (bar, counts) = (&self.0.bar, job.counts.unwrap_or_default());
        if bar.is_hidden() {
            let mid_line = self.0.mid_line.load(Ordering::Relaxed);
            if mid_line || self.0.began.elapsed() < BAR_DELAY || !io::stderr().is_terminal() {
                return;
            }
            let style = ProgressStyle::with_template(if counts.total > 1 { BAR } else { SPINNER });
            bar.set_style(style.expect("the templates are constants").progress_chars("━╸━"));
            bar.set_length(counts.total.into());
            bar.set_elapsed(self.0.began.elapsed());
            bar.set_draw_target(ProgressDrawTarget::stderr());
            if !bar.is_hidden() {
                bar.enable_steady_tick(Duration::from_millis(100));
            }
        }
        let ended = counts.total.saturating_sub(counts.waiting + counts.running);
        let message = match &job.waiting_reason {
            reason if !reason.is_empty() && counts.running == 0 => format!("waiting: {}", printable(reason)),
            _ => words::counts(&tidegate_proto::tasks::v1::TaskCounts { succeeded: 0, waiting: 0, ..counts }),
        };
        bar.set_position(ended.into());
        bar.set_message(message);
    }

    pub(crate) fn hide_progress(&self) {
        self.0.hide_bar();
    }
}

impl Screen {
    fn redirect(&self) -> MutexGuard<'_, Redirect> {
        self.redirect.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn hide_bar(&self) {
        if !self.bar.is_hidden() {
            self.bar.disable_steady_tick();
            self.bar.finish_and_clear();
            self.bar.set_draw_target(ProgressDrawTarget::hidden());
            self.bar.reset();
        }
    }

    fn shows(&self, stream: OutputStream) -> bool {
        self.stdout_shares_screen || stream != OutputStream::Stdout
    }

    fn write(&self, pieces: &[(OutputStream, Bytes)]) -> io::Result<()> {
        match pieces.iter().rfind(|(stream, data)| self.shows(*stream) && !data.is_empty()) {
            // `suspend` holds the bar's lock, which a full pipe must not keep from others.
            Some((_, last)) if last.ends_with(b"\n") && !self.bar.is_hidden() => {
                return self.bar.suspend(|| self.write_plainly(pieces));
            }
            // The bar would overwrite an unfinished line, so it stays away until that ends.
            Some(_) => self.hide_bar(),
            None => {}
        }
        self.write_plainly(pieces)
    }

    fn write_plainly(&self, pieces: &[(OutputStream, Bytes)]) -> io::Result<()> {
        for run in pieces.chunk_by(|a, b| a.0 == b.0) {
            let (stream, bytes) = (run[0].0, run.iter().map(|(_, data)| &data[..]).collect::<Vec<_>>().concat());
            match stream {
                OutputStream::Stdout => io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())?,
                OutputStream::Stderr => io::stderr().write_all(&bytes)?,
                OutputStream::Unspecified => {
                    self.end_line();
                    io::stderr().write_all(&bytes)?;
                }
            }
            self.redirect().note_written(stream, bytes.len());
            if let Some(last) = bytes.last().filter(|_| self.shows(stream)) {
                self.mid_line.store(*last != b'\n', Ordering::Relaxed);
            }
        }
        Ok(())
    }

    fn end_line(&self) {
        if self.mid_line.swap(false, Ordering::Relaxed) {
            let _ = io::stderr().write_all(b"\n");
            self.redirect().note_written(OutputStream::Stderr, 1);
        }
    }
}

fn notice(text: &str) -> Bytes {
    format!("tidegate: {text}\n").into()
}
