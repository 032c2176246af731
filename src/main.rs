fn main() -> std::process::ExitCode {
    topic_relay::cli::main()
}
