//! The names of a service's queues in the store. A change needs a new store format.

pub(super) const BACKLOGS: &str = "backlog/";

pub(super) fn backlog(service: &str, target: &str) -> String {
    format!("{BACKLOGS}{service}/{target}")
}

/// This and the next two are in the store of records. No service has an empty name.
pub(super) fn copies(service: &str, target: &str) -> String {
    format!("{service}/{target}")
}

pub(super) fn session(service: &str) -> String {
    format!("/session/{service}")
}

pub(super) fn streams(service: &str, target: &str) -> String {
    format!("/streams/{service}/{target}")
}

/// The service of a record of a session, or the `SERVICE/TARGET` of a record of copies.
pub(super) fn keeper(queue: &str) -> Option<&str> {
    queue.strip_prefix(&session("")).or((!queue.starts_with('/')).then_some(queue))
}

/// Without a target, the queue for what fails before the fanout.
pub(super) fn aside(service: &str, target: Option<&str>) -> String {
    ["aside", service].into_iter().chain(target).collect::<Vec<_>>().join("/")
}

/// What stands before `INSTANCE/TABLE` in the name of each queue of held records.
pub(super) fn held_prefix(service: &str) -> String {
    format!("held/{service}/")
}
