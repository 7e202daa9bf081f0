//! The names of metadata that carries a credential, whatever the configuration says.

const WELL_KNOWN: [&str; 27] = [
    "authorization",
    "proxy-authorization",
    "cookie",
    "api-key",
    "apikey",
    "cf-access-client-secret",
    "cf-access-jwt-assertion",
    "grpcgateway-authorization",
    "grpcgateway-cookie",
    "ocp-apim-subscription-key",
    "private-token",
    "x-access-token",
    "x-amz-security-token",
    "x-amzn-oidc-accesstoken",
    "x-amzn-oidc-data",
    "x-api-key",
    "x-api-token",
    "x-auth-request-access-token",
    "x-auth-token",
    "x-forwarded-access-token",
    "x-forwarded-authorization",
    "x-goog-api-key",
    "x-goog-iap-jwt-assertion",
    "x-ms-token-aad-access-token",
    "x-ms-token-aad-id-token",
    "x-serverless-authorization",
    "x-vault-token",
];

/// Whether the metadata `name`, in lower case, is widely used for a credential.
pub fn is_well_known(name: &str) -> bool {
    WELL_KNOWN.contains(&name)
}

/// Whether the metadata `name` even sounds like a credential's. It errs on the safe side, for what is only shown.
pub fn may_be_one(name: &str) -> bool {
    const HINTS: [&str; 12] = [
        "auth",
        "bearer",
        "cookie",
        "credential",
        "jwt",
        "key",
        "otp",
        "pass",
        "secret",
        "session",
        "signature",
        "token",
    ];
    let is_ours = matches!(name, "idempotency-key" | "tidegate-order-key");
    // An address may hold one in its query, and proxies pass on the one that they were asked for.
    let is_address = name.split(['-', '_']).any(|word| matches!(word, "path" | "query" | "referer" | "uri" | "url"));
    // A browser can give a WebSocket no other header, so many put a token there.
    let is_subprotocol = name == "sec-websocket-protocol";
    is_well_known(name) || is_address || is_subprotocol || (!is_ours && HINTS.iter().any(|hint| name.contains(hint)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_hold_a_credential() {
        let addresses = ["referer", "x-original-uri", "x-original-url", "x-forwarded-uri", "x-envoy-original-path"];
        assert_eq!(addresses.map(may_be_one), [true; 5]);
        assert!(may_be_one("sec-websocket-protocol"));
        assert_eq!(["x-security-level", "x-request-id", "idempotency-key"].map(may_be_one), [false; 3]);
    }
}
