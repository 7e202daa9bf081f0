//! Mistakes that would leave a gateway open, or shut, are found before it starts.

use crate::issuer::USERS;
use crate::{PARTNERS, Scene};

#[tokio::test]
async fn each_mistake_is_named_and_no_secret_is_quoted() {
    let scene = Scene::new().await;
    scene.run(&["certificate", "one", "two"]).await;
    scene.write("short", "hunter2");
    let route = |keys| format!("{PARTNERS}[[routes]]\n{keys}");
    let jwt = |keys| format!("{USERS}{keys}");
    let tls = |keys| format!("[listener_defaults]\ntls = {{ cert = 'tls/one.pem', {keys} }}");
    for (settings, words) in [
        (route("auth = ['partner']"), "routes[0].auth[0]: there is no [auth.partner]; did you mean `partners`?"),
        (route("deny = [{ caller = '*' }]"), "deny[0].caller: nobody is verified here"),
        (route("auth = ['partners']\ndeny = [{ caller = 'bob' }]"), "as in \"partners:NAME\""),
        (route("auth = ['partners']\ndeny = [{ caller = 'partners:Zoë' }]"), "percent-encode"),
        (route("deny = [{ method = 'a.S/M' }]"), "the method's name alone"),
        (route("metadata = { tidegate-caller = 'partners:bob' }"), "routes[0].metadata: a route would see"),
        (route("rate_limit = { calls = 0 }"), "rate_limit.calls"),
        ("[auth.token.api_keys]\nfile = 'keys'".to_owned(), "this name is built in"),
        ("[auth.empty]".to_owned(), "give one of api_keys, jwt and external"),
        ("[auth.a.api_keys]\nfile = 'short'".to_owned(), "auth.a.api_keys.file: cannot use short: line 1"),
        (jwt(""), "give one of jwks_url, key_file and secret_file"),
        (jwt("secret_file = 'short'"), "at least 32 bytes"),
        (jwt("key_file = 'tls/one.key'"), "it has no JWK, public key or certificate"),
        (jwt("key_file = 'keys'\nalgorithms = ['HS256']"), "go with secret_file"),
        (jwt("key_file = 'keys'\nalgorithms = ['none']"), "unknown value `none`"),
        (jwt("jwks_url = 'http://issuer.test/keys'"), "use https://"),
        (jwt("jwks_url = 'https://me:hunter2@issuer.test/keys'"), "with no user or password"),
        (tls("key = 'tls/two.key'"), "it is not the key of the certificate"),
        (tls("key = 'missing'"), "cannot use missing"),
        (tls("key = 'tls/one.key', client_optional = true"), "add client_ca"),
        ("tls = { cert = 'tls/one.pem' }".to_owned(), "cert and key go together"),
        ("credential = { file = 'keys' }".to_owned(), "backends.echo.credential.file"),
        ("[backends.b]\naddresses = ['https://me:hunter2@a.test:1']".to_owned(), "no user or password"),
        ("[backends.b]\naddresses = ['https://a.test', 'b.test:1']".to_owned(), "before every replica"),
    ] {
        scene.configure(&settings);
        let said = scene.complaint(scene.site.command(&["check", "gateway.toml"])).await;
        assert!(said.contains(words) && !said.contains("hunter2") && !said.contains("secret-of"), "{said}");
    }
}

#[tokio::test]
async fn an_https_listener_never_speaks_plaintext() {
    let scene = Scene::new().await;
    let address = format!("https://{}", scene.site.address());
    for role in [&["gateway"][..], &["journal", "--data-dir", "journal"]] {
        let command = scene.site.command(&[&["serve"], role, &["--listen", &address]].concat());
        assert!(scene.complaint(command).await.contains("https:// needs a certificate"), "{role:?}");
    }
}
