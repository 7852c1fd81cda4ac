// Two turns with a tool loop, a stream and a typed answer in Vercel's AI SDK.

const { Output, generateText, stepCountIs, streamText, tool } = require("ai");
const { z } = require("zod");

const [provider, name] = process.argv.slice(2);
const model = require(`@ai-sdk/${provider}`)[provider](name);
const cities = [];
const weather = tool({
  description: "Today's weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => {
    cities.push(city);
    return "Rain";
  },
});

async function main() {
  const messages = [{ role: "user", content: "Weather?" }];
  const options = { model, messages, tools: { weather }, stopWhen: stepCountIs(5) };
  const first = await generateText(options);
  messages.push(...first.response.messages, { role: "user", content: "Tomorrow?" });
  const pieces = [];
  for await (const piece of streamText(options).textStream) pieces.push(piece);
  const schema = z.object({ topic: z.string(), urgent: z.boolean() });
  const typed = await generateText({ model, prompt: "Label this", output: Output.object({ schema }) });
  return { cities, answer: first.text, pieces, label: typed.output };
}

main().then((found) => console.log(JSON.stringify(found)));
