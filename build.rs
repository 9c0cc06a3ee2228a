//! Compiles the crate's own kernels where there is an nvcc. The PTX in `kernels/ptx` serves
//! wherever that fails, so a toolkit can never break the build. Also prepares the manual for rustdoc.

#[allow(dead_code, reason = "the rest is for users' build scripts")]
#[path = "src/build/mod.rs"]
mod build;
#[path = "src/manual/prepare.rs"]
mod prepare;

fn main() -> Result<(), build::Error> {
    if let Err(error) = prepare::pages() {
        build::warn(&format!("rustdoc will fail, for the manual could not be copied: {error}"));
    }
    let files = ["kernels/bytes.cu", "kernels/convert.cu"];
    let kernels = files.into_iter().fold(build::Kernels::new().optional(), build::Kernels::file);
    kernels.compile().or_else(|error| {
        build::warn(&format!("using the shipped PTX, because: {error}"));
        // Only a compilation that succeeds says which headers it read.
        println!("cargo::rerun-if-changed=kernels");
        kernels.skip()
    })
}
