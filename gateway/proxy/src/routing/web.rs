//! Finds the route with `path` that takes a request, if one does.

use std::borrow::Cow;
use std::sync::Arc;

use gateway_spec::RouteConfig;
use gateway_spec::web_path::{self, PathPattern};
use http::Request;
use tidegate_rpc::{Reason, Refusal};

use super::plan::matches;
use super::{Rule, Snapshot};

/// As much as common servers take for the path and the query together.
const MAX_PATH_BYTES: usize = 8 << 10;

/// A request's route, and its path in the spelling that the route was chosen by.
pub struct WebRoute {
    pub(super) rule: Arc<Rule>,
    /// `None` if that is how it came.
    pub(super) normal_path: Option<String>,
}

impl WebRoute {
    pub fn config(&self) -> &Arc<RouteConfig> {
        &self.rule.route
    }
}

impl Snapshot {
    pub fn has_web_routes(&self) -> bool {
        !self.web_rules.is_empty()
    }

    /// `is_claimed` says whether a method or an HTTP rule wants the request, which `/*` then leaves to it.
    pub fn web_route<B>(
        &self,
        request: &Request<B>,
        is_claimed: impl Fn() -> bool,
    ) -> Result<Option<WebRoute>, Refusal> {
        let path = request.uri().path();
        let first = |path: &str| {
            let fits = |pattern: &PathPattern, guarded| {
                pattern.matches(path, guarded) && !(pattern.is_catch_all() && is_claimed())
            };
            let takes = |rule: &&Arc<Rule>| {
                matches(&rule.route, request) && rule.route.path.iter().any(|it| fits(it, rule.route.is_guarded()))
            };
            self.web_rules.iter().filter(|_| !web_path::is_own(path)).find(takes)
        };
        let refuse = |why: &str| Err(Reason::RequestMalformed.refusal(format!("the request's path is refused: {why}")));
        let normal = match web_path::normalize(path) {
            Ok(normal) if path.len() <= MAX_PATH_BYTES => normal,
            // An HTTP rule may have a use for it.
            _ if first(path).is_none() => return Ok(None),
            Ok(_) => return refuse(&format!("it has more than {MAX_PATH_BYTES} bytes")),
            Err(why) => return refuse(why),
        };
        let comparable = web_path::comparable(&normal);
        let Some(rule) = first(&comparable) else { return Ok(None) };
        let agrees = |reading: &String| first(reading).is_some_and(|other| Arc::ptr_eq(other, rule));
        if !web_path::other_readings(&comparable).iter().all(agrees) {
            return refuse("its %2F, %5C, \\ or ; could make it another route's; write it without them");
        }
        drop(comparable);
        let normal_path = if let Cow::Owned(normal) = normal { Some(normal) } else { None };
        Ok(Some(WebRoute { rule: rule.clone(), normal_path }))
    }
}
