const Redis = require("ioredis");

async function main(url, protocol) {
  const client = new Redis(url, { protocol: Number(protocol), retryStrategy: null });
  const subscriber = client.duplicate();
  const seen = { scanned: [], messages: [] };

  seen.set = await client.set("prices:AAPL", '{"bid":187.2}', "EX", 10000);
  seen.values = await client.mget("prices:AAPL", "absent");
  seen.expires = (await client.ttl("prices:AAPL")) > 0;
  seen.counts = await Promise.all(Array.from({ length: 100 }, () => client.incr("count")));
  seen.transaction = (await client.multi().set("a", "1").incr("a").get("a").exec()).map(([, result]) => result);
  for await (const keys of client.scanStream({ match: "prices:*" })) seen.scanned.push(...keys);
  seen.refused = await client.call("NONSENSE").catch((error) => error.message.split(" ")[0]);

  let finish;
  const finished = new Promise((resolve) => (finish = resolve));
  const collect = (channel, message) => seen.messages.push([channel, message]) === 2 && finish();
  subscriber.on("message", collect);
  subscriber.on("pmessage", (_pattern, channel, message) => collect(channel, message));
  await subscriber.subscribe("trades");
  await subscriber.psubscribe("news.*");
  seen.receivers = [await client.publish("trades", "first"), await client.publish("news.eu", "second")];
  await finished;
  await subscriber.unsubscribe();

  await Promise.all([subscriber.quit(), client.quit()]);
  console.log(JSON.stringify(seen));
}

main(...process.argv.slice(2));
