/// Unlike glibc's allocator it gives memory back after a burst, and it takes less processor time.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    windlass::main()
}
