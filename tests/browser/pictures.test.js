// Pictures: attached, shown, and kept through an edit. `SEEING_MODEL` has random weights.

import assert from "node:assert/strict";
import { story } from "./story.js";

story("a picture is attached, shown, and kept through an edit", [], async (it) => {
  const { server, page, open, go, sees, send, press, nextReply } = it;
  const attach = page.getByRole("button", { name: "Attach a picture" });
  await open();
  await go("Chat");
  await send("One", "turn 1");
  assert.equal(await attach.isVisible(), false);

  await server.restartWith(process.env.SEEING_MODEL);
  await page.evaluate(() => sessionStorage.clear());
  await page.goto("about:blank");
  await open();
  await go("Chat");
  const buffer = await page.screenshot({ clip: { x: 0, y: 0, width: 96, height: 64 } });
  const file = { name: "shot.png", mimeType: "image/png", buffer };
  const [chooser] = await Promise.all([page.waitForEvent("filechooser"), attach.click()]);
  await chooser.setFiles([file, file]);
  await page.getByRole("button", { name: "Remove" }).nth(1).click();
  await nextReply({ max_tokens: 2 });
  await send("What is this?", "turn 1");

  const shown = page.locator(".transcript article img");
  const isShown = async () => {
    await shown.evaluate((image) => image.decode());
    assert.equal(
      await shown.getAttribute("src"),
      `data:image/png;base64,${buffer.toString("base64")}`,
    );
  };
  await isShown();
  assert.equal(await page.locator(".attached img").count(), 0);

  await press("Edit", page.locator(".transcript article").first());
  await page.locator(".attached img").waitFor();
  await nextReply({ max_tokens: 2 });
  await send("And now?", "turn 2");
  await sees("And now?", ".transcript");
  await isShown();
});
