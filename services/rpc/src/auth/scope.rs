//! What a token may do, and what each method needs.

use std::fmt;
use std::str::FromStr;

use crate::catalog;

/// A part of Tidegate's own APIs. Only `Admin` includes the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Reads journals, jobs, their output and the cluster's state.
    Read,
    /// Creates, writes, purges and deletes journals.
    JournalWrite,
    /// Submits jobs of calls to back ends.
    SubmitCalls,
    /// Submits commands, and cancels and retries jobs.
    SubmitCommands,
    /// Everything but the calls between roles.
    Admin,
}

impl Scope {
    const ALL: [Self; 5] = [Self::Read, Self::JournalWrite, Self::SubmitCalls, Self::SubmitCommands, Self::Admin];

    fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::JournalWrite => "journal-write",
            Self::SubmitCalls => "submit-calls",
            Self::SubmitCommands => "submit-commands",
            Self::Admin => "admin",
        }
    }

    /// A method that is not listed needs `Admin`, so a new one starts closed.
    fn of(service: &str, method: &str) -> Self {
        match (service.rsplit('.').next().unwrap_or_default(), method) {
            ("JournalService", "GetJournal" | "ListJournals" | "Read" | "GetManifest")
            | ("JournalAdminService", "ListNodes")
            | ("GatewayService", "GetStatus" | "GetTraffic")
            | ("CallAdminService", "ListCalls" | "InspectCall" | "ListBacklogs")
            | (
                "TaskService",
                "GetJob" | "WaitJob" | "WatchJob" | "ListJobs" | "ListTasks" | "GetTask" | "ReadOutput",
            )
            | ("ScheduleService", "GetSchedule" | "ListSchedules")
            | ("ResourceManagerService", "GetCluster" | "ListExecutors" | "GetExecutor")
            | ("TaskExecutorService", "GetInfo" | "GetSlots" | "ReadOutput") => Self::Read,
            ("JournalService", "CreateJournal" | "SetRetention" | "DeleteJournal" | "NewEpoch")
            | ("JournalService", "Append" | "AppendStream" | "FinalizeSegment" | "Purge") => Self::JournalWrite,
            ("TaskService", "SubmitJob" | "UploadJob" | "CancelJob" | "RetryJob")
            | ("TaskService", "CheckJob" | "CancelTask" | "RetryTask" | "BatchCancelJobs" | "BatchRetryJobs")
            | ("CallAdminService", "RetryCalls" | "CancelCalls") => Self::SubmitCommands,
            _ => Self::Admin,
        }
    }
}

impl FromStr for Scope {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = || format!("a scope is one of {}", Self::ALL.map(Self::name).join(", "));
        Self::ALL.into_iter().find(|scope| scope.name() == text).ok_or_else(known)
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Who may make a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Anyone.
    Open,
    /// A holder of any token. The handler checks its scopes.
    AnyToken,
    /// A holder of a token with this scope.
    Scope(Scope),
    /// A holder of a token with the scope that the method needs, or `Read` for a page. Checked alone, it needs `Admin`.
    User,
    /// Another role.
    Cluster,
}

impl Access {
    /// What the method at `path` needs, in a service of Tidegate's own that is not open.
    pub fn of(path: &str) -> Self {
        let service = catalog::service_of(path);
        if catalog::is_internal(service) {
            return Self::Cluster;
        }
        Self::Scope(Scope::of(service, path.rsplit('/').next().unwrap_or_default()))
    }
}
