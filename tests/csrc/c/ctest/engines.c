#include "engines.h"

#include "support.h"

void splice(Bytes* bytes, size_t at, size_t removed, const void* inserted, size_t size) {
  const size_t rest = bytes->size - at - removed;
  char* data = calloc(at + size + rest + 1, 1);
  if (at) memcpy(data, bytes->data, at);
  if (size) memcpy(data + at, inserted, size);
  if (rest) memcpy(data + at + size, bytes->data + at + removed, rest);
  free(bytes->data);
  *bytes = (Bytes){data, at + size + rest};
}

static void append(Bytes* bytes, const void* data, size_t size) {
  splice(bytes, bytes->size, 0, data, size);
}

static void append_text(Bytes* bytes, const char* string) { append(bytes, string, strlen(string)); }

Bytes text(const char* string) {
  Bytes bytes = {NULL, 0};
  append_text(&bytes, string);
  return bytes;
}

Bytes read_file(const char* path) {
  FILE* file = fopen(path, "rb");
  CHECK(file);
  Bytes bytes = text("");
  char block[4096];
  for (size_t size; (size = fread(block, 1, sizeof block, file));) append(&bytes, block, size);
  fclose(file);
  return bytes;
}

void replace(Bytes* bytes, const char* old, const char* with) {
  const char* found = memmem(bytes->data, bytes->size, old, strlen(old));
  CHECK(found);
  splice(bytes, found - bytes->data, strlen(old), with, strlen(with));
}

uint32_t checksum(const void* data, size_t size) {
  uint32_t crc = 0xFFFFFFFF;
  for (size_t i = 0; i < size; ++i) {
    crc ^= ((const uint8_t*)data)[i];
    for (int bit = 0; bit < 8; ++bit) crc = crc & 1 ? crc >> 1 ^ 0xEDB88320 : crc >> 1;
  }
  return ~crc;
}

void seal(Bytes* bytes) {
  char* room = memmem(bytes->data, bytes->size, "crc32:00000000", 14);
  char digits[9];
  snprintf(digits, sizeof digits, "%08x", (unsigned)checksum(bytes->data, bytes->size));
  if (room) memcpy(room + 6, digits, 8);
}

/* The core's own `update` kernel, as x = 0 x + 0.5 context over the first sample's two frames. */
#define TARGET                                                                          \
  "{'kernels':{'k':{'cubin':'cubin','symbol':'update','threads':256,'shared':0}},"      \
  "'setup':[],'variants':[{'min_rows':1,'step':[],'prepare':[{'kernel':'k','blocks':1," \
  "'overlap':false,'args':['x','context',0,1056964608,60,'buffer:h','tensor:cubin']}]}]}"

Bytes metadata(Kind kind) {
  Bytes json = text(
      "{'diffusion_rollout':3,'checksum':'crc32:00000000','grid':[3,5],'context':2,'future':4,"
      "'channels':['u','\\u03c6'],'mean':[0.5,-3],'std':[0.25,2],'schedule':'cosine','probe':[],"
      "'max_rows':8,'calibrations':[{'ddim_steps':3,'tolerance':0.15,'error_gain':0.05,"
      "'hindcast_order':0,'hindcast_limits':[1e6,1e6,1e6,1e6,1e6,1e6,1e6,1e6,"
      "1e6,1e6,1e6,1e6,1e6,1e6,1e6,1e6,1e6,1e6,1e6,1e6],'tau':");
  /* These τ lie among the uncertainties, so that steps vary. */
  append_text(&json, kind == ONNX ? "3.25}]" : "5}]");
  if (kind == KERNELS) {
    append_text(&json, ",'program':{'buffers':{'h':{'per_row':8,'per_level':4}},'targets':{");
    append_text(&json, "'sm_90':" TARGET ",'sm_75':" TARGET ",'sm_80':" TARGET);
    append_text(&json, ",'sm_100':" TARGET ",'sm_120':" TARGET "}}");
  } else if (kind == PLAN) {
    append_text(&json,
                ",'tensorrt':{'library':'tensorrt','version':'0.0.0.0','arch':'sm_90',"
                "'attention':'Triton'}");
  }
  append_text(&json, "}");
  for (char* quote; (quote = strchr(json.data, '\''));) *quote = '"';
  return json;
}

/* Appends a protobuf field that has a length, and frees the value. */
static void put(Bytes* message, int number, Bytes value) {
  append(message, &(uint8_t){number << 3 | 2}, 1);
  size_t rest = value.size;
  for (; rest >= 0x80; rest >>= 7) append(message, &(uint8_t){rest % 0x80 + 0x80}, 1);
  append(message, &(uint8_t){rest}, 1);
  append(message, value.data, value.size);
  free(value.data);
}

/* These follow onnx.proto: a NodeProto, and a ValueInfoProto of a float tensor of any shape. */
static Bytes node(const char* operation, const char* one, const char* other, const char* output) {
  Bytes message = text("");
  put(&message, 1, text(one));
  put(&message, 1, text(other));
  put(&message, 2, text(output));
  put(&message, 4, text(operation));
  return message;
}

static Bytes tensor(const char* name) {
  Bytes message = text("");
  put(&message, 1, text(name));
  put(&message, 2, text("\n\2\10\1"));
  return message;
}

/* v = level * concatenate(context, context) */
static Bytes wrap_onnx(Bytes json) {
  Bytes model = text("\10\11"); /* IR version 9 */
  Bytes graph = text(""), entry = text(""), twice = node("Concat", "context", "context", "twice");
  put(&twice, 5, text("\n\4axis\30\1\240\1\2")); /* the integer attribute axis = 1 */
  put(&graph, 1, twice);
  put(&graph, 1, node("Mul", "twice", "level", "v"));
  put(&graph, 11, tensor("context"));
  put(&graph, 11, tensor("x"));
  put(&graph, 11, tensor("level"));
  put(&graph, 12, tensor("v"));
  put(&model, 7, graph);
  put(&model, 8, text("\20\22")); /* opset 18 */
  put(&entry, 1, text("diffusion_rollout"));
  put(&entry, 2, json);
  put(&model, 14, entry);
  return model;
}

static Bytes wrap_kernels(Bytes json, Bytes cubin) {
  Bytes file = text("{\"__metadata__\":{\"diffusion_rollout\":\"");
  for (size_t i = 0; i < json.size; ++i) {
    if (json.data[i] == '"' || json.data[i] == '\\') splice(&json, i++, 0, "\\", 1);
  }
  append(&file, json.data, json.size);
  free(json.data);
  char end[128];
  snprintf(end, sizeof end,
           "\"},\"cubin\":{\"dtype\":\"U8\",\"shape\":[%zu],\"data_offsets\":[0,%zu]}}", cubin.size,
           cubin.size);
  append_text(&file, end);
  splice(&file, 0, 0, &(uint64_t){file.size}, 8);
  append(&file, cubin.data, cubin.size);
  return file;
}

Bytes wrap(Kind kind, Bytes json, Bytes cubin) {
  if (kind == ONNX) return wrap_onnx(json);
  if (kind == KERNELS) return wrap_kernels(json, cubin);
  splice(&json, 0, 0, "ftrt", 4);
  return json;
}
