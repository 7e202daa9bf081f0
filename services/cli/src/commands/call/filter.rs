//! The flags that choose calls.

use std::time::SystemTime;

use clap::builder::NonEmptyStringValueParser as NonEmpty;
use prost_types::Timestamp;
use tidegate_proto::calls::v1::CallFilter;

use crate::commands::job::task_states;
use crate::values;

/// No value may be empty: a script's unset variable would otherwise widen what it acts on.
#[derive(clap::Args)]
#[group(id = "filter")]
#[command(next_help_heading = "Filters")]
pub(crate) struct Filter {
    /// Only calls to this back end
    #[arg(long, value_name = "NAME", value_parser = NonEmpty::new())]
    pub(super) backend: Option<String>,
    /// Only calls to these methods, such as Charge or 'shop.v1.Payments/*'
    #[arg(long, value_name = "GLOB", value_parser = NonEmpty::new())]
    method: Option<String>,
    /// Only calls in these states; failed includes timed-out, lost and expired
    #[arg(long, value_delimiter = ',', value_parser = task_states())]
    state: Vec<i32>,
    /// Only calls whose last answer has one of these codes, such as INTERNAL
    #[arg(long, value_delimiter = ',', value_parser = NonEmpty::new())]
    code: Vec<String>,
    /// Only calls of this verified caller
    #[arg(long, value_name = "NAME", value_parser = NonEmpty::new())]
    caller: Option<String>,
    /// Only calls with this idempotency key
    #[arg(long, value_parser = NonEmpty::new())]
    key: Option<String>,
    /// Only calls with this order key
    #[arg(long, value_name = "KEY", value_parser = NonEmpty::new())]
    order_key: Option<String>,
    /// Only calls of this group
    #[arg(long, value_name = "NAME", value_parser = NonEmpty::new())]
    group: Option<String>,
    /// Only calls accepted since then: so long ago, such as 2h, or an RFC 3339 time
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,
    /// Only calls accepted before then
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Timestamp>,
    /// Only calls whose request has this value, such as customer.id=c-7; it may be given more than once
    #[arg(long = "where", value_name = "FIELD=VALUE")]
    fields: Vec<String>,
}

impl From<Filter> for CallFilter {
    fn from(flags: Filter) -> Self {
        Self {
            backend: flags.backend.unwrap_or_default(),
            method: flags.method.unwrap_or_default(),
            states: flags.state,
            codes: flags.code,
            caller: flags.caller.unwrap_or_default(),
            idempotency_key: flags.key.unwrap_or_default(),
            order_key: flags.order_key.unwrap_or_default(),
            group: flags.group.unwrap_or_default(),
            since: flags.since,
            until: flags.until,
            fields: flags.fields,
        }
    }
}

fn time(text: &str) -> Result<Timestamp, &'static str> {
    let ago = values::duration(text).ok().map(|ago| SystemTime::now() - ago);
    ago.or_else(|| tidegate_rpc::text::rfc3339(text))
        .map(Timestamp::from)
        .ok_or("write how long ago, such as 2h, or a time with its zone, such as 2031-05-04T09:00:00Z")
}
