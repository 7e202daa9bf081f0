//! Checks the names of services and methods, wherever the configuration has one.

use tidegate_rpc::catalog;

use crate::values::{Glob, Text};

pub(crate) fn is_name(glob: &Glob) -> bool {
    !glob.as_str().is_empty() && !glob.as_str().contains(['/', ' ', ','])
}

pub(crate) fn check_service(service: &Glob) -> Result<(), &'static str> {
    if !is_name(service) {
        Err("write one full service name with no slash, such as \"shop.v1.Orders\" or \"shop.*\"")
    } else if catalog::is_reserved(service.as_str()) {
        Err("the gateway answers this service itself, and never sends it to a back end; remove it")
    } else {
        Ok(())
    }
}

pub fn is_any(glob: &Option<Text<Glob>>) -> bool {
    glob.as_ref().is_none_or(|glob| glob.as_str() == "*")
}
