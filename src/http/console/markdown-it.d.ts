// The server gives `vendor/markdown-it.js` under this name.
export { default } from "markdown-it";
