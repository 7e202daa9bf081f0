//! What a token says, held against what a provider requires.

use std::time::Duration;

use gateway_spec::{ClaimValue, JwtConfig};
use http::HeaderValue;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{Map, Value};
use tidegate_rpc::{Reason, Refusal};

/// The claims that hold a list as words with spaces between them. In any other, a word is no entry.
const SCOPES: [&str; 3] = ["scope", "scp", "scopes"];
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b',');

#[derive(Deserialize)]
pub(in crate::security) struct Claims(Map<String, Value>);

impl Claims {
    pub(super) fn is_from(&self, issuer: &str) -> bool {
        self.0.get("iss").is_some_and(|claim| claim == issuer)
    }

    /// The caller's name, if the token is for us and holds at `now`, which counts from 1970.
    pub(super) fn subject(&self, config: &JwtConfig, now: Duration) -> Result<String, Refusal> {
        let (now, leeway) = (now.as_secs_f64(), config.leeway().as_secs_f64());
        if now >= self.read("exp", Value::as_f64)? + leeway {
            return Err(Reason::JwtExpired.refusal("the JWT has expired; get a new token"));
        }
        if self.0.contains_key("nbf") && now < self.read("nbf", Value::as_f64)? - leeway {
            return Err(Reason::JwtNotYetValid.refusal("the JWT is not valid yet (nbf); check the clocks"));
        }
        // Cognito's access tokens name their client in place of an audience.
        let audiences = match self.0.get("aud").or_else(|| self.0.get("client_id")) {
            Some(Value::Array(several)) => several.as_slice(),
            one => one.map(std::slice::from_ref).unwrap_or_default(),
        };
        if !config.audiences.iter().any(|ours| audiences.iter().any(|theirs| theirs == ours)) {
            let message = format!("the JWT's audience (aud) must include {}", config.audiences.join(" or "));
            return Err(Reason::JwtAudienceWrong.refusal(message));
        }
        self.read(config.caller_claim(), Value::as_str).map(str::to_owned)
    }

    /// Whether the claim `name` equals `wanted`, or is a list or a scope that contains it.
    pub(in crate::security) fn has(&self, name: &str, wanted: &ClaimValue) -> bool {
        self.entries(name).iter().any(|entry| match (entry, wanted) {
            (Value::String(text), ClaimValue::Text(wanted)) => {
                text == wanted || (SCOPES.contains(&name) && text.split_ascii_whitespace().any(|word| word == wanted))
            }
            // Issuers differ in whether they quote these, and a denial must hold either way.
            (Value::String(text), ClaimValue::Number(wanted)) => text.parse() == Ok(*wanted),
            (Value::String(text), ClaimValue::Flag(wanted)) => text.parse() == Ok(*wanted),
            (Value::Number(number), ClaimValue::Text(wanted)) => wanted.parse().is_ok_and(|it| *number == it),
            (Value::Bool(flag), ClaimValue::Text(wanted)) => wanted.parse() == Ok(*flag),
            (_, ClaimValue::Number(wanted)) => entry == wanted,
            (_, ClaimValue::Flag(wanted)) => entry == wanted,
            (_, ClaimValue::Text(_)) => false,
        })
    }

    /// The claim `name` for a back end: text as it is, a list with commas and anything else as JSON, all percent-encoded.
    pub(in crate::security) fn as_metadata(&self, name: &str) -> Option<HeaderValue> {
        let encode = |entry: &Value| {
            let text = entry.as_str().map_or_else(|| entry.to_string(), str::to_owned);
            let text = utf8_percent_encode(&text, ESCAPED).to_string();
            // HTTP would drop the spaces at either end, and so make two values one.
            if text.trim() == text { text } else { text.replace(' ', "%20") }
        };
        let entries: Vec<_> = self.entries(name).iter().map(encode).collect();
        HeaderValue::try_from(entries.join(",")).ok().filter(|_| !entries.is_empty())
    }

    /// A name with dots is that of one claim if there is such a claim, and otherwise a way into nested ones.
    fn entries(&self, name: &str) -> &[Value] {
        let nested = || {
            let mut steps = name.split('.');
            let outer = self.0.get(steps.next()?)?;
            steps.try_fold(outer, |object, step| object.get(step))
        };
        match self.0.get(name).or_else(nested) {
            None | Some(Value::Null) => &[],
            Some(Value::Array(several)) => several,
            Some(one) => std::slice::from_ref(one),
        }
    }

    fn read<'a, T>(&'a self, name: &str, as_type: fn(&'a Value) -> Option<T>) -> Result<T, Refusal> {
        let missing = || Reason::JwtClaimMissing.refusal(format!("the JWT needs a well-formed claim `{name}`"));
        self.0.get(name).and_then(as_type).ok_or_else(missing)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_claim_is_checked_and_a_mistyped_one_never_passes() {
        let config = toml::from_str("issuer = 'i'\naudiences = ['a', 'b']\nleeway = '10s'").unwrap();
        for (name, value, refusal) in [
            ("exp", json!(990.5), None),
            ("exp", json!(990), Some("JWT_EXPIRED")),
            ("exp", json!(-1), Some("JWT_EXPIRED")),
            ("exp", json!("2000"), Some("JWT_CLAIM_MISSING")),
            ("exp", json!(null), Some("JWT_CLAIM_MISSING")),
            ("nbf", json!(1010), None),
            ("nbf", json!(1011), Some("JWT_NOT_YET_VALID")),
            ("nbf", json!("5000"), Some("JWT_CLAIM_MISSING")),
            ("aud", json!(["x", "b"]), None),
            ("aud", json!("ab"), Some("JWT_AUDIENCE_WRONG")),
            ("aud", json!([]), Some("JWT_AUDIENCE_WRONG")),
            ("sub", json!(7), Some("JWT_CLAIM_MISSING")),
        ] {
            let mut claims = json!({ "exp": 2000, "aud": "a", "sub": "s" });
            claims[name] = value;
            let outcome = Claims::deserialize(&claims).unwrap().subject(&config, Duration::from_secs(1000));
            assert_eq!(outcome.as_ref().err().map(|refusal| refusal.reason().name()), refusal, "{claims}");
        }
    }

    #[test]
    fn a_rule_finds_a_whole_value_and_never_a_part_of_one() {
        let claims = json!({
            "scope": "orders.read orders.write", "name": "not admin", "realm": { "roles": ["a", "b,c"] },
            "https://x.test/id": 7, "verified": "true", "odd": " é\r\n",
        });
        let claims = Claims::deserialize(&claims).unwrap();
        let has = |name, value: Value| claims.has(name, &ClaimValue::deserialize(value).unwrap());
        assert!(
            has("scope", json!("orders.write")) && has("realm.roles", json!("b,c")) && has("verified", json!(true))
        );
        assert!(has("https://x.test/id", json!(7)) && has("https://x.test/id", json!("7")));
        assert!(!has("scope", json!("orders")) && !has("name", json!("admin")) && !has("realm.roles", json!("b")));
        assert!(!has("missing", json!("")) && !has("verified", json!(false)));
        let passed = ["scope", "realm.roles", "odd"].map(|name| claims.as_metadata(name).unwrap());
        assert_eq!(passed, ["orders.read orders.write", "a,b%2Cc", "%20%C3%A9%0D%0A"]);
        assert_eq!(claims.as_metadata("missing"), None);
    }

    #[test]
    fn a_client_id_counts_only_where_there_is_no_audience() {
        let config = toml::from_str("issuer = 'i'\naudiences = ['a']").unwrap();
        let passes = |mut claims: Value| {
            (claims["exp"], claims["sub"]) = (json!(2000), json!("s"));
            Claims::deserialize(&claims).unwrap().subject(&config, Duration::ZERO).is_ok()
        };
        assert!(passes(json!({ "client_id": "a" })));
        assert!(!passes(json!({ "client_id": "b" })) && !passes(json!({ "client_id": "a", "aud": "b" })));
    }
}
