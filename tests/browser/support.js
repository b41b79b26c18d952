// The real server and a real Chromium, for the tests, the benchmark and the README's picture.
// `BINARY` and `MODEL` say what to serve. It all runs under `scripts/offline`.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync } from "node:fs";
import { networkInterfaces, tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { chromium } from "playwright-core";

/** A new folder that goes with the namespace's home. */
export function folder() {
  return mkdtempSync(join(tmpdir(), "console-"));
}

export class Server {
  url = "";
  log = "";
  /** @type {import("node:child_process").ChildProcess | undefined} */
  #child;

  /** @param {string[]} flags */
  constructor(...flags) {
    const { MODEL = "" } = process.env;
    this.flags = ["serve", "--model-path", MODEL, "--snapshot-dir", folder(), ...flags];
  }

  /** A restart keeps the store and the port. */
  async start() {
    const port = this.url ? new URL(this.url).port : "0";
    const { BINARY = "" } = process.env;
    const child = spawn(BINARY, [...this.flags, "--port", port], { stdio: "pipe" });
    [this.#child, this.log] = [child, ""];
    this.url = await new Promise((resolve, reject) => {
      child.on("exit", () => reject(new Error(`the server did not start:\n${this.log}`)));
      child.stderr.on("data", (text) => {
        this.log = (this.log + text).slice(-20_000);
        const url = this.log.match(/listening on (\S+)\n/)?.[1];
        if (url) resolve(url);
      });
    });
    return this;
  }

  /** @param {NodeJS.Signals} signal */
  async stop(signal = "SIGKILL") {
    if (this.#child?.kill(signal)) await once(this.#child, "exit");
  }

  /** @param {NodeJS.Signals} signal */
  signal(signal) {
    this.#child?.kill(signal);
  }

  /** @param {string} model */
  async restartWith(model) {
    await this.stop("SIGTERM");
    this.flags[this.flags.indexOf("--model-path") + 1] = model;
    await this.start();
  }

  /** A call that must succeed. @param {string} path @param {object} body @returns {Promise<any>} */
  async post(path, body, key = "") {
    const headers = { authorization: `Bearer ${key}` };
    const reply = await fetch(this.url + path, {
      method: "POST",
      headers,
      body: JSON.stringify(body),
    });
    const json = await reply.json();
    assert.equal(reply.status, 200, JSON.stringify(json));
    return json;
  }

  /** A greedy turn. @param {string} content @param {object} fields */
  say(content, fields, key = "") {
    const request = { messages: [{ role: "user", content }], temperature: 0, ...fields };
    return this.post("/v1/chat/completions", request, key);
  }
}

/**
 * Starts the SeaweedFS at `WEED`, and gives the flags of a server that stores in it. The namespace
 * has all ports free, and ends it.
 */
export async function startBucket() {
  const dir = folder();
  Object.assign(process.env, {
    AWS_ACCESS_KEY_ID: "test-key-id",
    AWS_SECRET_ACCESS_KEY: "test-secret-key",
    AWS_ENDPOINT_URL: "http://127.0.0.1:8333",
  });
  const flags = [
    ...["server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-filer", "-s3", "-s3.port.iceberg=0"],
    ...["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=50"],
    ...["-volume.minFreeSpace=0", `-dir=${dir}`],
    ...[`-filer.localSocket=${dir}/filer.sock`, `-s3.localSocket=${dir}/s3.sock`],
  ];
  // Growing further volumes in its first seconds would stall every write.
  const env = { ...process.env, WEED_MASTER_VOLUME_GROWTH_COPY_1: "1" };
  const child = spawn(process.env.WEED ?? "", flags, { cwd: dir, env, stdio: "ignore" });
  child.unref();
  // Too long to be kept with its name, so that it takes a volume.
  const probe = { method: "PUT", body: "x".repeat(10_000) };
  const isReady = async () =>
    (await fetch("http://127.0.0.1:8888/buckets/store/ready", probe)).ok &&
    (await fetch("http://127.0.0.1:8333/status")).ok;
  while (!(await isReady().catch(() => false))) {
    assert.equal(child.exitCode, null, "SeaweedFS stopped");
    await setTimeout(200);
  }
  return ["--snapshot-remote", "s3://store/console"];
}

export function launchBrowser() {
  const names = Object.keys(networkInterfaces());
  assert.deepEqual(names, ["lo"], "Chromium calls home; run this under scripts/offline");
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" });
  return chromium.launch({ executablePath: executablePath.trim() });
}
