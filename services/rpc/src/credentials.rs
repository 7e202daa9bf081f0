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
    // A referring page's address may hold one in its query.
    is_well_known(name) || name == "referer" || (!is_ours && HINTS.iter().any(|hint| name.contains(hint)))
}
