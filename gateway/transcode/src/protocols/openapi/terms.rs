//! What the routes add to an operation: its credentials, and whether it can be durable.

use gateway_spec::Offers;
use http::HeaderName;
use http::header::AUTHORIZATION;
use serde_json::{Value, json};

use crate::protocols::dialect::JSON;
use crate::schema::Method;

/// The callers of one listener.
pub trait Audience: Send + 'static {
    fn offers(&self) -> Offers;

    /// `None` if none of them may call `method`.
    fn terms(&self, method: &Method) -> Option<Terms>;
}

#[derive(Default)]
pub struct Terms {
    /// A caller needs one of these, by their names.
    pub schemes: Vec<(String, Scheme)>,
    /// Some callers need none of them.
    pub is_open: bool,
    pub may_be_durable: bool,
    /// The request gives its own order key.
    pub is_ordered: bool,
}

/// A way to prove who is calling.
pub enum Scheme {
    ApiKey(HeaderName),
    Jwt(HeaderName),
    Certificate,
}

/// The name of each header in `components`, its name in HTTP, and what it does.
const DURABLE_HEADERS: [(&str, &str, &str); 5] = [
    (
        "Durable",
        "tidegate-durable",
        "Stores the call, and delivers it until it is answered. `async` answers 202 at once.",
    ),
    (
        "IdempotencyKey",
        "idempotency-key",
        "A durable call that repeats this key joins the first, and does not run again.",
    ),
    ("Delay", "tidegate-delay", "Holds a durable call back, for a time such as `10m` or until an RFC 3339 time."),
    ("Attempts", "tidegate-attempts", "The most deliveries of a durable call."),
    ("OrderKey", "tidegate-order-key", "Durable calls that share this key are delivered one at a time, in order."),
];

impl Terms {
    pub(super) fn apply(&self, operation: &mut Value, parameters: &mut Vec<Value>) {
        if !self.schemes.is_empty() {
            let needed = self.schemes.iter().map(|(name, _)| json!({ name: [] }));
            operation["security"] = needed.chain(self.is_open.then(|| json!({}))).collect();
        }
        if self.may_be_durable {
            let names =
                DURABLE_HEADERS.iter().map(|(name, ..)| name).filter(|it| !self.is_ordered || **it != "OrderKey");
            parameters.extend(names.map(|name| json!({ "$ref": format!("#/components/parameters/{name}") })));
            operation["responses"]["202"] = json!({ "$ref": "#/components/responses/Accepted" });
        }
    }
}

/// Adds to `components` what `all` refer to.
pub(super) fn define<'a>(all: impl Iterator<Item = &'a Terms> + Clone, components: &mut Value) {
    for (name, scheme) in all.clone().flat_map(|terms| &terms.schemes) {
        components["securitySchemes"][name] = match scheme {
            Scheme::ApiKey(header) if header == AUTHORIZATION => json!({ "type": "http", "scheme": "bearer" }),
            Scheme::Jwt(header) if header == AUTHORIZATION => {
                json!({ "type": "http", "scheme": "bearer", "bearerFormat": "JWT" })
            }
            Scheme::ApiKey(header) | Scheme::Jwt(header) => {
                json!({ "type": "apiKey", "in": "header", "name": header.as_str() })
            }
            Scheme::Certificate => json!({ "type": "mutualTLS" }),
        };
    }
    if !all.into_iter().any(|terms| terms.may_be_durable) {
        return;
    }
    // No name of a message has a dot.
    components["schemas"]["Tidegate.Durability"] = json!({ "type": "string", "enum": ["wait", "async"] });
    for (key, name, description) in DURABLE_HEADERS {
        let schema = match key {
            "Durable" => json!({ "$ref": "#/components/schemas/Tidegate.Durability" }),
            "Attempts" => json!({ "type": "integer", "minimum": 1, "maximum": 100 }),
            _ => json!({ "type": "string", "minLength": 1, "maxLength": 255 }),
        };
        components["parameters"][key] =
            json!({ "name": name, "in": "header", "description": description, "schema": schema });
    }
    let header = |description: &str| json!({ "description": description, "schema": { "type": "string" } });
    components["responses"]["Accepted"] = json!({
        "description": "The durable call is stored, and will be delivered.",
        "headers": { "Location": header("Where its result will be."), "tidegate-job": header("Its id.") },
        "content": { JSON: { "schema": {} } },
    });
}
