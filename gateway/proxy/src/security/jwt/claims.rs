//! What a token says, held against what a provider requires.

use std::time::Duration;

use gateway_spec::JwtConfig;
use serde::Deserialize;
use serde_json::{Map, Value};
use tidegate_rpc::{Reason, Refusal};

#[derive(Deserialize)]
pub(super) struct Claims(Map<String, Value>);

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
