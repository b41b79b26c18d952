// The real server and a real Chromium, for the tests, the benchmark and the README's picture.
// `BINARY` and `MODEL` say what to serve. It all runs under `scripts/offline`.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync } from "node:fs";
import { networkInterfaces, tmpdir } from "node:os";
import { join } from "node:path";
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

export function launchBrowser() {
  const names = Object.keys(networkInterfaces());
  assert.deepEqual(names, ["lo"], "Chromium calls home; run this under scripts/offline");
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" });
  return chromium.launch({ executablePath: executablePath.trim() });
}
