fn main() -> std::process::ExitCode {
    snapserve::run()
}
