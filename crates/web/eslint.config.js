import js from "@eslint/js";
import globals from "globals";

const message = "Names come from a target. Build elements with h(), which keeps text as text.";

export default [
  js.configs.recommended,
  { languageOptions: { globals: globals.browser }, rules: { eqeqeq: "error", "prefer-const": "error" } },
  {
    files: ["static/**"],
    rules: {
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({ property, message })),
      ],
    },
  },
  { files: ["tests/**"], languageOptions: { globals: globals.node } },
];
