// Converts numbers of one type to another, to the same values as src/element.rs.
//
// A program holds one pair. FROM and TO are the types in memory, where f16 and bf16 are ushort.
// FROM_kind and TO_kind are defined too, where a kind is INTEGER, F16, BF16, F32 or F64. An integer
// TO comes with TO_MIN and TO_MAX.

#if defined(FROM_F64) || defined(TO_F64)
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

// `load` gives a source's exact value, in a type that the device computes with.
#if defined(FROM_F16)
typedef float Value;
// Loading and storing `half` needs no extension.
Value load(global const ushort* at) { return vload_half(0, (global const half*)at); }
#elif defined(FROM_BF16)
typedef float Value;
Value load(global const ushort* at) { return as_float((uint)*at << 16); }
#else
typedef FROM Value;
Value load(global const FROM* at) { return *at; }
#endif

// `to_odd` truncates to a float and sets its last bit if anything was lost, so that rounding the
// result to 16 bits gives what rounding the original would.
#if defined(FROM_INTEGER)
float to_odd(Value value) {
  ulong magnitude = value < 0 ? -(ulong)value : (ulong)value;
  int lost = max(40 - (int)clz(magnitude), 0);
  ulong kept = magnitude >> lost;
  float odd = (float)((kept | (kept << lost != magnitude)) << lost);
  return value < 0 ? -odd : odd;
}
#elif defined(FROM_F64)
float to_odd(Value value) {
  float nearest = (float)value;
  if ((double)nearest == value || isnan(value)) return nearest;
  return as_float((as_uint(nearest) - (fabs((double)nearest) > fabs(value))) | 1);
}
#else
float to_odd(Value value) { return value; }
#endif

#if defined(TO_F16)
void store(global ushort* at, Value value) { vstore_half_rte(to_odd(value), 0, (global half*)at); }
#else
TO narrow(Value value) {
#if defined(TO_BF16)
  uint bits = as_uint(to_odd(value));
  if ((bits & 0x7fffffff) > 0x7f800000) return (ushort)(bits >> 16 | 0x40);
  return (ushort)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
#elif defined(TO_INTEGER) && !defined(FROM_INTEGER)
  // As a float, TO_MAX is exact or rounds up to a power of two, so all that is below it fits.
  if (isnan(value)) return 0;
  if (value <= (Value)TO_MIN) return TO_MIN;
  if (value >= (Value)TO_MAX) return TO_MAX;
  return (TO)value;
#elif defined(TO_F32) && defined(FROM_INTEGER)
  // Oclgrind takes a signed `long` through `double`, which rounds twice.
  if (sizeof(Value) == 8 && value < 0) return -(float)-(ulong)value;
  return sizeof(Value) == 8 ? (float)(ulong)value : (float)value;
#else
  return (TO)value;
#endif
}

void store(global TO* at, Value value) { *at = narrow(value); }
#endif

// A work-item takes BATCH numbers, a work-group apart, and has all their loads in flight at once.
kernel void convert(ulong first, global TO* dst, ulong dst_offset, global const FROM* src,
                    ulong src_offset, ulong len) {
  ulong stride = get_local_size(0);
  ulong start = (ITEM(first) - get_local_id(0)) * BATCH + get_local_id(0);
  Value values[BATCH];
  for (int k = 0; k < BATCH; k++)
    if (start + k * stride < len) values[k] = load(src + src_offset + start + k * stride);
  for (int k = 0; k < BATCH; k++)
    if (start + k * stride < len) store(dst + dst_offset + start + k * stride, values[k]);
}
