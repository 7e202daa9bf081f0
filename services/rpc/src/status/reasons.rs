//! Every reason, with its name on the wire and its usual code. Each comment is also its line in docs/errors.md.

use tonic::Code;

macro_rules! reasons {
    ($($area:literal { $(#[doc = $meaning:literal] $variant:ident = ($name:literal, $code:ident),)+ })+) => {
        /// Why Tidegate itself failed a call. The names on the wire are public, and never change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason {
            $($(#[doc = $meaning] $variant,)+)+
        }

        impl Reason {
            /// Each part of the product, with its reasons and what they mean.
            #[cfg(test)]
            const BY_AREA: &[(&str, &[(Self, &str)])] = &[$(($area, &[$((Self::$variant, $meaning),)+]),)+];

            /// As in the trailer `tidegate-error`.
            pub fn name(self) -> &'static str {
                match self {
                    $($(Self::$variant => $name,)+)+
                }
            }

            /// The code that goes with it, unless the protocol or a back end calls for another.
            pub fn code(self) -> Code {
                match self {
                    $($(Self::$variant => Code::$code,)+)+
                }
            }

            pub(super) fn named(name: &str) -> Option<Self> {
                match name {
                    $($($name => Some(Self::$variant),)+)+
                    _ => None,
                }
            }
        }
    };
}

reasons! {
    "Any call" {
        /// The caller broke off its request. A role other than the gateway says ABORTED.
        CallerLeft = ("CALLER_LEFT", Cancelled),
        /// A connection failed during the call, which may have run.
        ConnectionLost = ("CONNECTION_LOST", Unavailable),
        /// The deadline passed. The message says what the call was waiting for.
        DeadlineExceeded = ("DEADLINE_EXCEEDED", DeadlineExceeded),
        /// The address is not of the role, cluster or version that was expected.
        HandshakeRefused = ("HANDSHAKE_REFUSED", FailedPrecondition),
        /// The metadata is over the limit of the gateway or of a replica.
        MetadataTooLarge = ("METADATA_TOO_LARGE", ResourceExhausted),
        /// One of Tidegate's own services has no such method.
        MethodUnknown = ("METHOD_UNKNOWN", Unimplemented),
        /// This process does not lead. The message names the leader, if there is one.
        NotLeader = ("NOT_LEADER", Unavailable),
        /// The readiness page's answer while the process takes no work.
        NotReady = ("NOT_READY", Unavailable),
        /// No leader was found in time.
        NoLeader = ("NO_LEADER", Unavailable),
        /// A role has too much work in flight.
        Overloaded = ("OVERLOADED", ResourceExhausted),
        /// There is no such page under `/_tidegate`.
        PageUnknown = ("PAGE_UNKNOWN", NotFound),
        /// A call has no path.
        PathMissing = ("PATH_MISSING", InvalidArgument),
        /// A call between roles failed, and its request is too long to be sent again.
        ReplayImpossible = ("REPLAY_IMPOSSIBLE", Unavailable),
        /// Nothing here serves the service. A handshake or a health check says NOT_FOUND.
        ServiceUnknown = ("SERVICE_UNKNOWN", Unimplemented),
        /// The process stopped before the call ended.
        ShuttingDown = ("SHUTTING_DOWN", Unavailable),
        /// `grpc-timeout` cannot be read.
        TimeoutMalformed = ("TIMEOUT_MALFORMED", InvalidArgument),
        /// No address of a role takes a connection.
        Unreachable = ("UNREACHABLE", Unavailable),
        /// Some role is too old for this call.
        UpgradeUnfinished = ("UPGRADE_UNFINISHED", Unavailable),
        /// The versions that were offered cannot be read.
        VersionMalformed = ("VERSION_MALFORMED", InvalidArgument),
        /// Caller and server have no version in common.
        VersionMismatch = ("VERSION_MISMATCH", FailedPrecondition),
    }
    "Credentials and guards" {
        /// The API key is not known.
        ApiKeyWrong = ("API_KEY_WRONG", Unauthenticated),
        /// The external authorization server denies the call. The code follows from the HTTP status that it gives.
        AuthorizationDenied = ("AUTHORIZATION_DENIED", PermissionDenied),
        /// The external authorization server has given no usable answer in time, so the call is refused.
        AuthorizationUnavailable = ("AUTHORIZATION_UNAVAILABLE", Unavailable),
        /// The route's `allow` or `deny` refuses the call.
        CallerDenied = ("CALLER_DENIED", PermissionDenied),
        /// The credential's name for the caller is empty or too long.
        CallerInvalid = ("CALLER_INVALID", Unauthenticated),
        /// The connection has no client certificate that is still trusted.
        CertificateUntrusted = ("CERTIFICATE_UNTRUSTED", Unavailable),
        /// Only the cluster's token opens this service.
        ClusterTokenNeeded = ("CLUSTER_TOKEN_NEEDED", PermissionDenied),
        /// The route needs a credential, and the call has none.
        CredentialsMissing = ("CREDENTIALS_MISSING", Unauthenticated),
        /// The call has a credential twice.
        CredentialsRepeated = ("CREDENTIALS_REPEATED", Unauthenticated),
        /// A browser named a host that the loopback listener does not list.
        HostNotAllowed = ("HOST_NOT_ALLOWED", PermissionDenied),
        /// The issuer's keys cannot be fetched.
        JwksUnavailable = ("JWKS_UNAVAILABLE", Unavailable),
        /// The JWT's algorithm is not one of the provider's.
        JwtAlgorithmWrong = ("JWT_ALGORITHM_WRONG", Unauthenticated),
        /// The JWT is for another audience.
        JwtAudienceWrong = ("JWT_AUDIENCE_WRONG", Unauthenticated),
        /// A claim that the JWT needs is missing or malformed.
        JwtClaimMissing = ("JWT_CLAIM_MISSING", Unauthenticated),
        /// The JWT has expired.
        JwtExpired = ("JWT_EXPIRED", Unauthenticated),
        /// The JWT is from another issuer.
        JwtIssuerWrong = ("JWT_ISSUER_WRONG", Unauthenticated),
        /// The credential is not a signed JWT.
        JwtMalformed = ("JWT_MALFORMED", Unauthenticated),
        /// The JWT's `nbf` is in the future.
        JwtNotYetValid = ("JWT_NOT_YET_VALID", Unauthenticated),
        /// No key of the provider signed the JWT.
        JwtSignatureWrong = ("JWT_SIGNATURE_WRONG", Unauthenticated),
        /// The provider's file has been gone or broken for too long.
        KeysExpired = ("KEYS_EXPIRED", Unauthenticated),
        /// The configuration is guarded, and no route matches the call.
        NoRoute = ("NO_ROUTE", PermissionDenied),
        /// The page's origin is not in `http.cors_origins`.
        OriginNotAllowed = ("ORIGIN_NOT_ALLOWED", PermissionDenied),
        /// The route or the caller is over its rate.
        RateLimited = ("RATE_LIMITED", ResourceExhausted),
        /// The token lacks the scope for this method.
        ScopeMissing = ("SCOPE_MISSING", PermissionDenied),
        /// The call came in plaintext to a TLS port.
        TlsRequired = ("TLS_REQUIRED", FailedPrecondition),
        /// The call has no token.
        TokenMissing = ("TOKEN_MISSING", Unauthenticated),
        /// The gateway has no token, and the caller is not its own user or root.
        TokenNotSet = ("TOKEN_NOT_SET", Unauthenticated),
        /// The token is not known.
        TokenWrong = ("TOKEN_WRONG", Unauthenticated),
    }
    "Proxied calls" {
        /// The back end is at `max_calls`, and the call found no place in time.
        BackendBusy = ("BACKEND_BUSY", ResourceExhausted),
        /// The back end answered with something other than gRPC. The code follows from its HTTP status.
        BackendNotGrpc = ("BACKEND_NOT_GRPC", Unknown),
        /// The back end turned every attempt away unread.
        BackendRefused = ("BACKEND_REFUSED", Unavailable),
        /// A back end that may serve the call has yet to say what it serves.
        BackendUndiscovered = ("BACKEND_UNDISCOVERED", Unavailable),
        /// A web back end has passed its `response_timeout` or `idle_timeout`, or its route's `timeout`.
        BackendTimeout = ("BACKEND_TIMEOUT", DeadlineExceeded),
        /// The request's body stalled for `limits.body_timeout`.
        BodyTimeout = ("BODY_TIMEOUT", DeadlineExceeded),
        /// The gateway is at `limits.max_buffered_size`.
        BuffersFull = ("BUFFERS_FULL", ResourceExhausted),
        /// The replica is at `max_connections`, and none had room in time.
        ConnectionsFull = ("CONNECTIONS_FULL", ResourceExhausted),
        /// The gateway met a bug of its own in this call, which may have run.
        GatewayFault = ("GATEWAY_FAULT", Internal),
        /// The back end closed its connection over the call's malformed metadata.
        MetadataRejected = ("METADATA_REJECTED", InvalidArgument),
        /// The call has a `tidegate-` header that Tidegate does not know.
        MetadataUnknown = ("METADATA_UNKNOWN", InvalidArgument),
        /// A gRPC request is not a POST over HTTP/2.
        NotGrpc = ("NOT_GRPC", Internal),
        /// The listener's `serves` leaves the call out.
        NotServedHere = ("NOT_SERVED_HERE", Unimplemented),
        /// No replica of the back end can be reached.
        NoReplica = ("NO_REPLICA", Unavailable),
        /// The path is not of the form `/package.Service/Method`.
        PathMalformed = ("PATH_MALFORMED", Unimplemented),
        /// The back end's response breaks the protocol or its schema. One with no status is UNKNOWN.
        ReplyMalformed = ("REPLY_MALFORMED", Internal),
        /// Several back ends serve the service, and no route chooses one.
        ServiceAmbiguous = ("SERVICE_AMBIGUOUS", Unimplemented),
        /// The back end reset the call's stream. The code follows from the reset's.
        StreamReset = ("STREAM_RESET", Unavailable),
        /// The gateway has as many taps open as it allows.
        TooManyTaps = ("TOO_MANY_TAPS", ResourceExhausted),
        /// The listener is at `max_connections`.
        TooManyConnections = ("TOO_MANY_CONNECTIONS", ResourceExhausted),
    }
    "REST, Connect and gRPC-Web" {
        /// The request is over `http.max_body_size`.
        BodyTooLarge = ("BODY_TOO_LARGE", ResourceExhausted),
        /// The request's content type is not one that the path takes.
        ContentTypeUnsupported = ("CONTENT_TYPE_UNSUPPORTED", InvalidArgument),
        /// The message is compressed in a way that the gateway cannot undo.
        EncodingUnsupported = ("ENCODING_UNSUPPORTED", Unimplemented),
        /// The path does not take this HTTP method.
        HttpMethodNotAllowed = ("HTTP_METHOD_NOT_ALLOWED", Unimplemented),
        /// The body is not JSON, or does not fit the request's type.
        JsonInvalid = ("JSON_INVALID", InvalidArgument),
        /// The method's schema cannot be decoded.
        JsonUnavailable = ("JSON_UNAVAILABLE", Unimplemented),
        /// A parameter of the path or the query does not fit its field.
        ParameterInvalid = ("PARAMETER_INVALID", InvalidArgument),
        /// No method or rule has this path. Connect says UNIMPLEMENTED.
        PathUnknown = ("PATH_UNKNOWN", NotFound),
        /// A call that expects one reply got none, or several.
        ReplyCountWrong = ("REPLY_COUNT_WRONG", Unimplemented),
        /// The call ran, but a value of its reply has no JSON, or the types of its stored reply are not known.
        ReplyNotJson = ("REPLY_NOT_JSON", Internal),
        /// The reply is larger than the gateway will read.
        ReplyTooLarge = ("REPLY_TOO_LARGE", ResourceExhausted),
        /// The request breaks its protocol, or is cut short.
        RequestMalformed = ("REQUEST_MALFORMED", InvalidArgument),
        /// The gateway made the request from JSON, and the replicas in reach would misread it, or give no schema for it.
        SchemaDiffers = ("SCHEMA_DIFFERS", Unavailable),
        /// A back end that may have the path, or the replica that was to get JSON, has not given its schema yet.
        SchemaPending = ("SCHEMA_PENDING", Unavailable),
    }
    "Durable calls" {
        /// The call was cancelled. The message says if it may have run.
        CallCancelled = ("CALL_CANCELLED", Cancelled),
        /// The call had no final answer within its `expiry`.
        CallExpired = ("CALL_EXPIRED", DeadlineExceeded),
        /// The last allowed attempt got no answer, and may have run.
        CallLost = ("CALL_LOST", Unknown),
        /// The call has a credential that is neither stored nor dropped.
        CredentialNotStored = ("CREDENTIAL_NOT_STORED", FailedPrecondition),
        /// One of the durable headers has a wrong value.
        DurableMetadataInvalid = ("DURABLE_METADATA_INVALID", InvalidArgument),
        /// The route forbids durable calls.
        DurableOff = ("DURABLE_OFF", FailedPrecondition),
        /// The request cannot be parsed, or the field that orders or groups it is too long.
        FieldInvalid = ("FIELD_INVALID", InvalidArgument),
        /// The route's `order_by` or `group_by` names no scalar field of the method's request.
        FieldUnknown = ("FIELD_UNKNOWN", FailedPrecondition),
        /// The idempotency key was used with another request.
        KeyReused = ("KEY_REUSED", InvalidArgument),
        /// The gateway has no resource manager.
        ManagerNotSet = ("MANAGER_NOT_SET", FailedPrecondition),
        /// The resource manager does not answer.
        ManagerUnreachable = ("MANAGER_UNREACHABLE", Unavailable),
        /// A message is cut short, or cannot be decompressed.
        MessageMalformed = ("MESSAGE_MALFORMED", Internal),
        /// A message that the gateway must read is over its limit.
        MessageTooLarge = ("MESSAGE_TOO_LARGE", ResourceExhausted),
        /// The call or its key belongs to a caller with other credentials.
        NotTheCaller = ("NOT_THE_CALLER", PermissionDenied),
        /// Only a unary call can be durable.
        NotUnary = ("NOT_UNARY", InvalidArgument),
        /// As many pauses are in force as may be.
        TooManyPauses = ("TOO_MANY_PAUSES", ResourceExhausted),
        /// The `wait` of `GetCall` is out of range.
        WaitInvalid = ("WAIT_INVALID", InvalidArgument),
    }
    "Jobs" {
        /// The task has no such attempt.
        AttemptUnknown = ("ATTEMPT_UNKNOWN", NotFound),
        /// The request names too many jobs.
        BatchTooLarge = ("BATCH_TOO_LARGE", InvalidArgument),
        /// A job with calls must come through a gateway, in one message.
        CallUnchecked = ("CALL_UNCHECKED", InvalidArgument),
        /// Tasks depend on each other in a circle.
        DependencyCycle = ("DEPENDENCY_CYCLE", InvalidArgument),
        /// A task depends on a name that no task has.
        DependencyUnknown = ("DEPENDENCY_UNKNOWN", InvalidArgument),
        /// A filter or a pause has a mistake, or an action was given no filter.
        FilterInvalid = ("FILTER_INVALID", InvalidArgument),
        /// More than one job's id begins with these digits.
        JobAmbiguous = ("JOB_AMBIGUOUS", InvalidArgument),
        /// The job is refused, for the reason in the message.
        JobInvalid = ("JOB_INVALID", InvalidArgument),
        /// The job has nothing to retry.
        JobSucceeded = ("JOB_SUCCEEDED", FailedPrecondition),
        /// The job has too many tasks or bytes.
        JobTooLarge = ("JOB_TOO_LARGE", ResourceExhausted),
        /// The job has been undone, and the retry was not to start it anew.
        JobUndone = ("JOB_UNDONE", FailedPrecondition),
        /// Only a job that has ended can be retried or deleted.
        JobUnfinished = ("JOB_UNFINISHED", FailedPrecondition),
        /// No job has this id, or it was deleted, or its retention has passed.
        JobUnknown = ("JOB_UNKNOWN", NotFound),
        /// The resource manager stood down during the call, which may have taken effect.
        ManagerChanged = ("MANAGER_CHANGED", Unavailable),
        /// The task is a command, and no call.
        NotACall = ("NOT_A_CALL", InvalidArgument),
        /// The task is a call, and has no output.
        NotACommand = ("NOT_A_COMMAND", InvalidArgument),
        /// The attempt's output is damaged, or its executor is gone.
        OutputLost = ("OUTPUT_LOST", DataLoss),
        /// The executor does not have the attempt's output.
        OutputMissing = ("OUTPUT_MISSING", NotFound),
        /// The page token is not from an earlier page.
        PageTokenInvalid = ("PAGE_TOKEN_INVALID", InvalidArgument),
        /// The queue's name or weight is not allowed.
        QueueInvalid = ("QUEUE_INVALID", InvalidArgument),
        /// The `request_id` was used for another job, or for other records.
        RequestIdReused = ("REQUEST_ID_REUSED", InvalidArgument),
        /// A call's JSON body no longer fits the schemas, or a reference in it has no value. Nothing was sent.
        StepUnsendable = ("STEP_UNSENDABLE", FailedPrecondition),
        /// The task cannot be cancelled or retried by itself. The message says what to do.
        TaskBound = ("TASK_BOUND", FailedPrecondition),
        /// A task is refused. The message names it.
        TaskInvalid = ("TASK_INVALID", InvalidArgument),
        /// The job has no task with this index.
        TaskUnknown = ("TASK_UNKNOWN", NotFound),
        /// As many queues have settings as may.
        TooManyQueues = ("TOO_MANY_QUEUES", ResourceExhausted),
        /// Unfinished tasks have as many combinations of queue and requirements as they may.
        TooManyRequirements = ("TOO_MANY_REQUIREMENTS", ResourceExhausted),
        /// The parts of an uploaded job do not fit together.
        UploadInvalid = ("UPLOAD_INVALID", InvalidArgument),
    }
    "Schedules" {
        /// The schedule was set, paused or ticked while this was on its way.
        ScheduleChanged = ("SCHEDULE_CHANGED", Aborted),
        /// The schedule is another token's, and the caller's lacks the scope `admin`.
        ScheduleForeign = ("SCHEDULE_FOREIGN", PermissionDenied),
        /// The schedule is refused, for the reason in the message.
        ScheduleInvalid = ("SCHEDULE_INVALID", InvalidArgument),
        /// An earlier job of the schedule has not ended, and its overlap allows no other.
        ScheduleOverlaps = ("SCHEDULE_OVERLAPS", FailedPrecondition),
        /// The token that the schedule acts as has been removed.
        ScheduleTokenRemoved = ("SCHEDULE_TOKEN_REMOVED", FailedPrecondition),
        /// No schedule has this name.
        ScheduleUnknown = ("SCHEDULE_UNKNOWN", NotFound),
        /// There are as many schedules as there may be.
        TooManySchedules = ("TOO_MANY_SCHEDULES", ResourceExhausted),
    }
    "Storage" {
        /// A backup met damage in the archive, which the node is clearing.
        ArchiveDamaged = ("ARCHIVE_DAMAGED", DataLoss),
        /// The archive has as many files as it can have.
        ArchiveFull = ("ARCHIVE_FULL", ResourceExhausted),
        /// The archive does not answer.
        ArchiveUnavailable = ("ARCHIVE_UNAVAILABLE", Unavailable),
        /// The back end's pending calls are at a quota, or at half of it.
        BacklogFull = ("BACKLOG_FULL", ResourceExhausted),
        /// The journal's disk is too full for this work.
        DiskFull = ("DISK_FULL", ResourceExhausted),
        /// The archive's index is being built, or is catching up.
        IndexBehind = ("INDEX_BEHIND", Unavailable),
        /// The record of the job or call cannot be read.
        JobDamaged = ("JOB_DAMAGED", DataLoss),
        /// Unfinished work fills `--job-memory`.
        JobMemoryFull = ("JOB_MEMORY_FULL", ResourceExhausted),
        /// The resource manager's journal is damaged.
        RepairNeeded = ("REPAIR_NEEDED", Unavailable),
        /// The back end's stored calls are at their quota.
        StorageFull = ("STORAGE_FULL", ResourceExhausted),
    }
    "Executors" {
        /// The executor's advertised address cannot be read.
        AddressInvalid = ("ADDRESS_INVALID", InvalidArgument),
        /// Another executor answers at the advertised address.
        AddressTaken = ("ADDRESS_TAKEN", FailedPrecondition),
        /// The executor has already followed a later resource manager.
        EpochStale = ("EPOCH_STALE", Unavailable),
        /// `tidegate-executor` is not ASCII.
        ExecutorIdMalformed = ("EXECUTOR_ID_MALFORMED", InvalidArgument),
        /// Another running executor has this id.
        ExecutorIdTaken = ("EXECUTOR_ID_TAKEN", FailedPrecondition),
        /// The executor's description of itself is refused.
        ExecutorInvalid = ("EXECUTOR_INVALID", InvalidArgument),
        /// There are several executors, and the call names none.
        ExecutorNotNamed = ("EXECUTOR_NOT_NAMED", InvalidArgument),
        /// No executor has this id.
        ExecutorUnknown = ("EXECUTOR_UNKNOWN", NotFound),
        /// The resource manager cannot call the executor at its advertised address.
        ExecutorUnreachable = ("EXECUTOR_UNREACHABLE", FailedPrecondition),
        /// The grace time of a drain is out of range.
        GraceInvalid = ("GRACE_INVALID", InvalidArgument),
        /// An executor's first message is not a hello.
        HelloMissing = ("HELLO_MISSING", InvalidArgument),
        /// No executor has registered.
        NoExecutor = ("NO_EXECUTOR", Unavailable),
        /// A later registration has taken this one's place.
        RegistrationOvertaken = ("REGISTRATION_OVERTAKEN", Aborted),
        /// The executor must register again.
        SessionOver = ("SESSION_OVER", Unavailable),
        /// The cluster has as many executors as it may.
        TooManyExecutors = ("TOO_MANY_EXECUTORS", ResourceExhausted),
    }
    "Journals" {
        /// An earlier append of the stream failed.
        AppendSkipped = ("APPEND_SKIPPED", Aborted),
        /// The append has too many records or bytes.
        AppendTooLarge = ("APPEND_TOO_LARGE", InvalidArgument),
        /// The writer's epoch is older than the journal's.
        EpochFenced = ("EPOCH_FENCED", FailedPrecondition),
        /// The writer's epoch is newer than the journal's.
        EpochUnknown = ("EPOCH_UNKNOWN", FailedPrecondition),
        /// Too much is waiting for the journal.
        JournalBusy = ("JOURNAL_BUSY", Unavailable),
        /// A journal has this name.
        JournalExists = ("JOURNAL_EXISTS", AlreadyExists),
        /// The journal stopped sending records to a resource manager.
        JournalStalled = ("JOURNAL_STALLED", Unavailable),
        /// No journal has this name.
        JournalUnknown = ("JOURNAL_UNKNOWN", NotFound),
        /// The journal's name is not allowed.
        NameInvalid = ("NAME_INVALID", InvalidArgument),
        /// The append has no records.
        NoRecords = ("NO_RECORDS", InvalidArgument),
        /// The write may or may not take effect. Repeat it with the same `request_id`.
        OutcomeUnknown = ("OUTCOME_UNKNOWN", Unavailable),
        /// The records are no longer kept.
        RecordsPurged = ("RECORDS_PURGED", OutOfRange),
        /// The `request_id` is too long.
        RequestIdInvalid = ("REQUEST_ID_INVALID", InvalidArgument),
        /// `max_age` is out of range.
        RetentionInvalid = ("RETENTION_INVALID", InvalidArgument),
        /// No running node has a sound copy of the records.
        SegmentDamaged = ("SEGMENT_DAMAGED", DataLoss),
        /// The segment size is out of range.
        SegmentSizeInvalid = ("SEGMENT_SIZE_INVALID", InvalidArgument),
        /// There is no such segment, or it was purged.
        SegmentUnknown = ("SEGMENT_UNKNOWN", NotFound),
        /// The journal's next sequence is not the one expected.
        SequenceMismatch = ("SEQUENCE_MISMATCH", Aborted),
        /// The cluster has as many journals as it may.
        TooManyJournals = ("TOO_MANY_JOURNALS", ResourceExhausted),
        /// The cluster has as many segments as it may.
        TooManySegments = ("TOO_MANY_SEGMENTS", ResourceExhausted),
    }
    "Journal nodes" {
        /// A write was answered as one of another kind, which is a bug.
        AnswerMismatched = ("ANSWER_MISMATCHED", Internal),
        /// The node cannot give a peer the blocks that it asked for.
        BlocksMissing = ("BLOCKS_MISSING", NotFound),
        /// A checkpoint did not arrive whole.
        CheckpointCut = ("CHECKPOINT_CUT", Aborted),
        /// The node cannot read its disk.
        DiskFailed = ("DISK_FAILED", Unavailable),
        /// The change would leave no reachable majority.
        MajorityNeeded = ("MAJORITY_NEEDED", FailedPrecondition),
        /// Another change of members is under way.
        MembersChanging = ("MEMBERS_CHANGING", Unavailable),
        /// The node has not caught up with its leader.
        NodeBehind = ("NODE_BEHIND", Unavailable),
        /// The node cannot take part in its cluster. Its log says why.
        NodeFailed = ("NODE_FAILED", Unavailable),
        /// The node was removed, and needs an empty directory to join again.
        NodeRemoved = ("NODE_REMOVED", FailedPrecondition),
        /// The cluster has no such node.
        NodeUnknown = ("NODE_UNKNOWN", NotFound),
        /// The node does not answer the leader.
        NodeUnreachable = ("NODE_UNREACHABLE", FailedPrecondition),
        /// No node gave a sound copy of a segment to one that is catching up.
        SegmentUnavailable = ("SEGMENT_UNAVAILABLE", Unavailable),
        /// The cluster has as many nodes as it may.
        TooManyNodes = ("TOO_MANY_NODES", FailedPrecondition),
        /// The node belongs to another cluster.
        WrongCluster = ("WRONG_CLUSTER", FailedPrecondition),
        /// Another node answers at this one's address.
        WrongNode = ("WRONG_NODE", FailedPrecondition),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::Reason;
    use crate::status::code_name;

    const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/errors.md");

    #[test]
    fn the_page_of_errors_is_current() {
        let page = fs::read_to_string(PAGE).unwrap();
        let mut expected = page.split("\n## ").next().unwrap().to_owned();
        for (area, reasons) in Reason::BY_AREA {
            expected += &format!("\n## {area}\n\n| Reason | Code | Meaning |\n|---|---|---|\n");
            for (reason, meaning) in *reasons {
                let (name, code) = (reason.name(), code_name(reason.code()));
                let safe = if reason.never_ran() { " Never ran." } else { "" };
                expected += &format!("| `{name}` | {code} |{meaning}{safe} |\n");
            }
        }
        if std::env::var_os("UPDATE_DOCS").is_some() {
            fs::write(PAGE, &expected).unwrap();
        }
        assert!(page == expected, "docs/errors.md was out of date; UPDATE_DOCS=1 makes this test rewrite it");
    }
}
