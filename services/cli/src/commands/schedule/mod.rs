//! `tidegate schedule`: sets, shows and controls schedules.

mod show;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use tidegate_proto::schedules::v1::*;

use super::job::file;
use crate::connection::Connection;
use crate::output::{self, printable};
use crate::values;

#[derive(clap::Subcommand)]
pub(crate) enum Args {
    /// Make a schedule, or replace the one with its name
    Set(Set),
    /// List the schedules by name
    #[command(after_help = "Example:\n  tidegate schedule list")]
    List {
        /// Print each as a line of JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a schedule with its next five times and its last runs
    #[command(after_help = "Example:\n  tidegate schedule show nightly")]
    Show {
        /// The schedule
        name: String,
        /// Print it as a line of JSON, with its job
        #[arg(long)]
        json: bool,
    },
    /// Stop a schedule's ticks; the jobs that it has made go on
    #[command(after_help = "Example:\n  tidegate schedule pause nightly")]
    Pause(Named),
    /// Let a schedule tick again; the ticks of the pause do not run
    #[command(after_help = "Example:\n  tidegate schedule resume nightly")]
    Resume(Named),
    /// Submit a schedule's job now, and print its id
    #[command(after_help = "Example:\n  tidegate job wait $(tidegate schedule trigger nightly)")]
    Trigger(Named),
    /// Forget a schedule; the jobs that it has made go on
    #[command(after_help = "Example:\n  tidegate schedule delete nightly")]
    Delete(Named),
}

#[derive(clap::Args)]
pub(crate) struct Named {
    /// The schedule
    name: String,
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("times").required(true)))]
#[command(
    after_help = "Example:\n  tidegate schedule set nightly job.toml --cron '0 3 * * *' --time-zone Europe/Berlin"
)]
pub(crate) struct Set {
    /// Its name
    name: String,
    /// The job file, which is read now; - is stdin
    #[arg(value_name = "JOBFILE")]
    file: PathBuf,
    /// Minute, hour, day of the month, month and day of the week, or a name such as @daily
    #[arg(long, value_name = "EXPR", group = "times")]
    cron: Option<String>,
    /// Tick at this interval, 1s or more, the first time that long from now
    #[arg(long, value_name = "DURATION", group = "times", value_parser = values::duration)]
    every: Option<Duration>,
    /// The zone of --cron, such as Europe/Berlin [default: UTC]
    #[arg(long, value_name = "ZONE")]
    time_zone: Option<String>,
    /// What a tick does while an earlier job has not ended
    #[arg(long, value_enum, default_value = "skip")]
    overlap: OverlapName,
    /// After an outage the latest missed tick runs, if it is no older than this [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    catch_up: Option<Duration>,
    /// Print the schedule as a line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, clap::ValueEnum)]
enum OverlapName {
    /// Make no job
    Skip,
    /// Make one that waits for the earlier ones
    Queue,
    /// Make one that starts at once
    Allow,
}

pub(crate) async fn run(args: Args, connection: &Connection) -> anyhow::Result<ExitCode> {
    let mut schedules = connection.client()?.schedules();
    let print = |schedule: Option<Schedule>, json: bool| match schedule.unwrap_or_default() {
        schedule if json => output::json(&schedule),
        schedule => Ok(show::one(&schedule)?),
    };
    match args {
        Args::Set(set) => {
            let json = set.json;
            print(schedules.set_schedule(set.request()?).await?.into_inner().schedule, json)?;
        }
        Args::List { json } => {
            let (mut request, mut all) =
                (ListSchedulesRequest { page_size: 1000, page_token: String::new() }, Vec::new());
            loop {
                let page = schedules.list_schedules(request.clone()).await?.into_inner();
                all.extend(page.schedules);
                request.page_token = page.next_page_token;
                if request.page_token.is_empty() {
                    break;
                }
            }
            if json { all.iter().try_for_each(output::json)? } else { show::table(&all)? }
        }
        Args::Show { name, json } => {
            print(schedules.get_schedule(GetScheduleRequest { name }).await?.into_inner().schedule, json)?;
        }
        Args::Pause(Named { name }) => {
            show::table(
                schedules.pause_schedule(PauseScheduleRequest { name }).await?.into_inner().schedule.as_slice(),
            )?;
        }
        Args::Resume(Named { name }) => {
            show::table(
                schedules.resume_schedule(ResumeScheduleRequest { name }).await?.into_inner().schedule.as_slice(),
            )?;
        }
        Args::Trigger(Named { name }) => {
            let triggered = schedules.trigger_schedule(TriggerScheduleRequest { name }).await?;
            writeln!(io::stdout(), "{}", triggered.into_inner().job_id)?;
        }
        Args::Delete(Named { name }) => {
            schedules.delete_schedule(DeleteScheduleRequest { name: name.clone() }).await?;
            writeln!(io::stdout(), "{}  deleted", printable(&name))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Set {
    fn request(self) -> anyhow::Result<SetScheduleRequest> {
        let overlap = match self.overlap {
            OverlapName::Skip => Overlap::Skip,
            OverlapName::Queue => Overlap::Queue,
            OverlapName::Allow => Overlap::Allow,
        };
        Ok(SetScheduleRequest {
            name: self.name,
            job: Some(file::read(&self.file)?),
            cron: self.cron.unwrap_or_default(),
            every: self.every.map(TryInto::try_into).transpose()?,
            time_zone: self.time_zone.unwrap_or_default(),
            overlap: overlap.into(),
            catch_up: self.catch_up.map(TryInto::try_into).transpose()?,
        })
    }
}
