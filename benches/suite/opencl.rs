//! The OpenCL back end: its fill against ours on CUDA, and its pair against the bare calls.

use std::ptr;

use opencl3::{
    command_queue::CommandQueue,
    context::Context,
    device::{CL_DEVICE_TYPE_ALL, Device as BareDevice, get_all_devices},
    memory::{Buffer, CL_MEM_READ_WRITE},
};
use streambox::{AsyncAllocator, Backend, Device, DeviceType, Error};

use crate::{
    OURS,
    measure::{GIB, KIB, Result, each_ns, host_ns, median, row},
};

pub fn opencl(best: &Device) -> Result {
    let device = match Device::find_opencl(None, DeviceType::Gpu) {
        Err(error @ Error::NoDevice { .. }) => {
            eprintln!("  skipped OpenCL: {error}");
            return Ok(());
        }
        device => device?,
    };
    let (ours, name) = (format!("{OURS} OpenCL"), device.info()?.name);
    eprintln!("  {device} is {name}");

    row("opencl", "fill", &ours, fill_rate(&device)?, "GB/s");
    if best.backend() == Backend::Cuda {
        row("opencl", "fill", &format!("{OURS} CUDA"), fill_rate(best)?, "GB/s");
    }

    let stream = device.new_stream()?;
    let bytes = AsyncAllocator::<u8>::new(&stream);
    let ns = host_ns(|| stream.synchronize(), 20_000, || bytes.uninit(4 * KIB))?;
    row("opencl", "pair", &ours, ns, "ns");
    row("opencl", "pair", "bare OpenCL", bare_pair_ns(&name)?, "ns");
    Ok(())
}

/// By the host's clock, which both back ends share, over enough fills to hide the last wait.
fn fill_rate(device: &Device) -> Result<f64> {
    const FILLS: usize = 20;
    let stream = device.new_stream()?;
    let mut array = AsyncAllocator::<f32>::new(&stream).zeroed(GIB / size_of::<f32>())?;
    let mut fills = || (0..FILLS).try_for_each(|_| array.fill(1.25)).and(stream.synchronize());
    Ok((FILLS * GIB) as f64 / median(5, || Ok(each_ns(1, &mut fills)?))?)
}

/// Creates, touches and releases a buffer. A driver allocates nothing until the first touch.
fn bare_pair_ns(name: &str) -> Result<f64> {
    let device = get_all_devices(CL_DEVICE_TYPE_ALL)?
        .into_iter()
        .map(BareDevice::new)
        .find(|device| device.name().is_ok_and(|found| found.trim() == name))
        .ok_or_else(|| format!("OpenCL lists no device called {name}"))?;
    let context = Context::from_device(&device)?;
    let queue = CommandQueue::create_default(&context, 0)?;
    // SAFETY: no host memory is given, the byte is within the buffer, and OpenCL keeps a released
    // buffer until its commands end.
    let pair = || unsafe {
        let mut buffer = Buffer::create(&context, CL_MEM_READ_WRITE, 4 * KIB, ptr::null_mut())?;
        queue.enqueue_fill_buffer(&mut buffer, &[0u8], 0, 1, &[])
    };
    host_ns(|| queue.finish(), 200, pair)
}
