const { createClient } = require("redis");

async function main(url, protocol) {
  const client = await createClient({ url, RESP: Number(protocol), socket: { reconnectStrategy: false } }).connect();
  const subscriber = await client.duplicate().connect();
  const seen = { scanned: [], messages: [] };

  seen.set = await client.set("prices:AAPL", '{"bid":187.2}', { expiration: { type: "EX", value: 10000 } });
  seen.values = await client.mGet(["prices:AAPL", "absent"]);
  seen.expires = (await client.ttl("prices:AAPL")) > 0;
  seen.counts = await Promise.all(Array.from({ length: 100 }, () => client.incr("count")));
  seen.transaction = await client.multi().set("a", "1").incr("a").get("a").exec();
  for await (const keys of client.scanIterator({ MATCH: "prices:*" })) seen.scanned.push(...keys);
  seen.refused = await client.sendCommand(["NONSENSE"]).catch((error) => error.message.split(" ")[0]);

  let finish;
  const finished = new Promise((resolve) => (finish = resolve));
  const collect = (message, channel) => seen.messages.push([channel, message]) === 2 && finish();
  await subscriber.subscribe("trades", collect);
  await subscriber.pSubscribe("news.*", collect);
  seen.receivers = [await client.publish("trades", "first"), await client.publish("news.eu", "second")];
  await finished;
  await subscriber.unsubscribe();

  await Promise.all([subscriber.close(), client.close()]);
  console.log(JSON.stringify(seen));
}

main(...process.argv.slice(2));
