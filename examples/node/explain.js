// node explain.js ADDRESS SERIES PHOTO...
import { readFileSync } from "node:fs";
import { createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { DataType, ExplainService } from "./generated/gradserve/v1/explain_pb.js";

const [address, series, ...photos] = process.argv.slice(2);
const client = createClient(ExplainService, createGrpcTransport({ baseUrl: `http://${address}` }));

function print(response) {
  const { target, label, score, heatmap } = response.explanations[0].maps[0];
  // Copied, because a Float32Array must start at a multiple of four bytes.
  const values = new Float32Array(Uint8Array.from(heatmap.data).buffer);
  console.log(JSON.stringify({ target, label, score, shape: heatmap.shape.map(Number), heatmap: [...values] }));
}

// One call, with a tensor.
const tensor = { dtype: DataType.FLOAT32, shape: [1000n, 12n], data: readFileSync(series) };
const inputs = [{ content: { case: "tensor", value: tensor } }];
print(await client.explain({ model: "ecg", inputs }, { timeoutMs: 30_000 }));

// A stream of image files. Each reply has its own status.
async function* requests() {
  for (const path of photos) {
    const inputs = [{ content: { case: "image", value: readFileSync(path) } }];
    yield { request: { model: "photos", requestId: path, inputs } };
  }
}
for await (const reply of client.explainStream(requests())) {
  if (reply.code === 0) print(reply.response);
  else console.error(`${reply.requestId}: ${reply.message}`);
}
