package redis

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/kv/ops"
)

// A command has either a planner or a runner.
type command struct {
	name string
	// arity counts the name. Below zero it is a minimum.
	arity int
	role  admin.Role
	keys  keyLayout
	// plan adds the command's operations, if any, to a transaction. Only such
	// commands can be queued after MULTI.
	plan planner
	// run writes its own reply, after all the commands before it have theirs.
	run runner
	// controlsTxn is for the commands of a transaction, which run at once and put
	// their reply in the batch.
	controlsTxn bool
	syntax      string
}

// Both take the name as args[0], and an error from either is the reply.
type (
	planner func(p *plan, args [][]byte) (reply, error)
	runner  func(c *conn, args [][]byte) error
)

// A keyLayout is as COMMAND reports it. A last of -1 is the last argument.
type keyLayout struct{ first, last, step int }

var oneKey, twoKeys, manyKeys, keyValues = keyLayout{1, 1, 1}, keyLayout{1, 2, 1}, keyLayout{1, -1, 1}, keyLayout{1, -1, 2}

// end returns the place after the last key.
func (k keyLayout) end(args [][]byte) int {
	if k.last < 0 {
		return len(args)
	}
	return k.last + 1
}

// noSlot is the slot of a command without keys, and severalSlots that of one whose keys share none.
const noSlot, severalSlots = -1, -2

func (k keyLayout) slot(args [][]byte) int {
	if k.first == 0 {
		return noSlot
	}
	slot := ops.Slot(args[k.first])
	for i := k.first + k.step; i < k.end(args); i += k.step {
		if ops.Slot(args[i]) != slot {
			return severalSlots
		}
	}
	return slot
}

// checkSlots refuses keys of several slots until the cluster can serve them.
func (c *conn) checkSlots(slot int) error {
	if slot == severalSlots && c.Cluster.Host().Level() < 2 {
		return errCrossSlot
	}
	return nil
}

var commands = map[string]*command{}

// The table is filled here because COMMAND, which is in it, reads it.
func init() {
	const anyone, read, write = admin.None, admin.Read, admin.Write
	const expiry, when = "EX s|PX ms|EXAT s|PXAT ms", " [NX|XX|GT|LT]"
	planned := func(syntax string, arity int, role admin.Role, keys keyLayout, p planner) {
		define(&command{syntax: syntax, arity: arity, role: role, keys: keys, plan: p})
	}
	planned("get key", 2, read, oneKey, each(ops.Get, value))
	planned("mget key...", -2, read, manyKeys, each(ops.Get, values))
	planned("getrange key start end", 4, read, oneKey, getRange)
	planned("substr key start end", 4, read, oneKey, getRange)
	planned("getbit key offset", 3, read, oneKey, getBit)
	planned("bitcount key [start end [BYTE|BIT]]", -2, read, oneKey, bitCount)
	planned("lcs key1 key2 [LEN] [IDX] [MINMATCHLEN n] [WITHMATCHLEN]", -3, read, twoKeys, lcs)
	planned("strlen key", 2, read, oneKey, each(ops.Stat, number))
	planned("exists key...", -2, read, manyKeys, each(ops.Stat, countFound))
	planned("type key", 2, read, oneKey, each(ops.Stat, typeName))
	planned("ttl key", 2, read, oneKey, each(ops.Stat, expiryIn(seconds)))
	planned("pttl key", 2, read, oneKey, each(ops.Stat, expiryIn(millis)))
	planned("expiretime key", 2, read, oneKey, each(ops.Stat, expiryIn(unixSeconds)))
	planned("pexpiretime key", 2, read, oneKey, each(ops.Stat, expiryIn(unixMillis)))

	planned("set key value [NX|XX] [GET] ["+expiry+"|KEEPTTL]", -3, write, oneKey, set)
	planned("setnx key value", 3, write, oneKey, withValue(ops.Op{Kind: ops.Put, If: ops.IfAbsent}, changed))
	planned("setex key s value", 4, write, oneKey, setExpiring(seconds))
	planned("psetex key ms value", 4, write, oneKey, setExpiring(millis))
	planned("getset key value", 3, write, oneKey, withValue(ops.Op{Kind: ops.Put, Return: true}, value))
	planned("getdel key", 2, write, oneKey, fixed(ops.Op{Kind: ops.Delete, Return: true}, value))
	planned("getex key ["+expiry+"|PERSIST]", -2, write, oneKey, getEx)
	planned("mset key value...", -3, write, keyValues, mset)
	planned("msetnx key value...", -3, write, keyValues, msetNX)
	planned("del key...", -2, write, manyKeys, each(ops.Delete, countFound))
	planned("unlink key...", -2, write, manyKeys, each(ops.Delete, countFound))
	planned("incr key", 2, write, oneKey, fixed(ops.Op{Kind: ops.Increment, N: 1}, number))
	planned("decr key", 2, write, oneKey, fixed(ops.Op{Kind: ops.Increment, N: -1}, number))
	planned("incrby key n", 3, write, oneKey, incrementBy(1))
	planned("decrby key n", 3, write, oneKey, incrementBy(-1))
	planned("incrbyfloat key n", 3, write, oneKey, withValue(ops.Op{Kind: ops.IncrementFloat}, substring))
	planned("setbit key offset 0|1", 4, write, oneKey, setBit)
	planned("rename key newkey", 3, write, twoKeys, rename(false))
	planned("renamenx key newkey", 3, write, twoKeys, rename(true))
	planned("copy source destination [DB 0] [REPLACE]", -3, write, twoKeys, copyKey)
	planned("append key value", 3, write, oneKey, withValue(ops.Op{Kind: ops.Append}, number))
	planned("setrange key offset value", 4, write, oneKey, setRange)
	planned("expire key s"+when, -3, write, oneKey, expire(seconds))
	planned("pexpire key ms"+when, -3, write, oneKey, expire(millis))
	planned("expireat key s"+when, -3, write, oneKey, expire(unixSeconds))
	planned("pexpireat key ms"+when, -3, write, oneKey, expire(unixMillis))
	planned("persist key", 2, write, oneKey, fixed(ops.Op{Kind: ops.Expire}, changed))

	planned("ping [message]", -1, read, keyLayout{}, ping)
	planned("echo message", 2, read, keyLayout{}, ping)
	planned("time", 1, read, keyLayout{}, hostTime)
	planned("select 0", 2, read, keyLayout{}, selectDB)

	for _, c := range []command{
		{syntax: "multi", arity: 1, role: read, run: (*conn).begin, controlsTxn: true},
		{syntax: "exec", arity: 1, role: read, run: (*conn).exec, controlsTxn: true},
		{syntax: "discard", arity: 1, role: read, run: (*conn).discard, controlsTxn: true},
		{syntax: "watch key...", arity: -2, role: read, keys: manyKeys, run: (*conn).watch, controlsTxn: true},
		{syntax: "unwatch", arity: 1, role: read, run: (*conn).unwatch, controlsTxn: true},
		{syntax: "quit", arity: -1, role: anyone, run: (*conn).quit, controlsTxn: true},

		{syntax: "scan cursor [MATCH pattern] [COUNT n] [TYPE type]", arity: -2, role: read, run: walking((*conn).scan)},
		{syntax: "keys pattern", arity: 2, role: read, run: walking((*conn).listKeys)},
		{syntax: "randomkey", arity: 1, role: read, run: walking((*conn).randomKey)},
		{syntax: "dbsize", arity: 1, role: read, run: walking((*conn).dbSize)},
		{syntax: "flushall [SYNC|ASYNC]", arity: -1, role: admin.Admin, run: (*conn).flushAll},
		{syntax: "flushdb [SYNC|ASYNC]", arity: -1, role: admin.Admin, run: (*conn).flushAll},

		{syntax: "subscribe channel...", arity: -2, role: read, run: subscribe(toChannel)},
		{syntax: "psubscribe pattern...", arity: -2, role: read, run: subscribe(toPattern)},
		{syntax: "unsubscribe [channel...]", arity: -1, role: read, run: unsubscribe(toChannel)},
		{syntax: "punsubscribe [pattern...]", arity: -1, role: read, run: unsubscribe(toPattern)},

		{syntax: "hello [2|3 [AUTH user token] [SETNAME name]]", arity: -1, role: anyone, run: (*conn).hello},
		{syntax: "auth [user] token", arity: -2, role: anyone, run: (*conn).auth},
		{syntax: "readonly", arity: 1, role: read, run: readMode(true)},
		{syntax: "readwrite", arity: 1, role: read, run: readMode(false)},
		{syntax: "info [section...]", arity: -1, role: read, run: (*conn).info},
		{syntax: "client ID|INFO|GETNAME|SETNAME|SETINFO", arity: -2, role: read, run: subcommands(clientCommands)},
		{syntax: "config GET pattern...|SET notify-keyspace-events flags", arity: -2, role: read, run: subcommands(configCommands)},
		{syntax: "cluster SLOTS|SHARDS|NODES|INFO|MYID|KEYSLOT", arity: -2, role: read, run: subcommands(clusterCommands)},
		{syntax: "command [COUNT|LIST|INFO|DOCS|GETKEYS]", arity: -1, role: read, run: (*conn).command},
	} {
		define(&c)
	}
}

func define(c *command) {
	c.name, _, _ = strings.Cut(c.syntax, " ")
	commands[c.name] = c
}

// lookup finds a word in any case, without allocating.
func lookup[T any](table map[string]T, word []byte) (found T, ok bool) {
	var lower [16]byte
	if len(word) > len(lower) {
		return found, false
	}
	for i, b := range word {
		if lower[i] = b; 'A' <= b && b <= 'Z' {
			lower[i] += 'a' - 'A'
		}
	}
	found, ok = table[string(lower[:len(word)])]
	return found, ok
}

func is(word []byte, name string) bool {
	return len(word) == len(name) && bytes.EqualFold(word, []byte(name))
}

func fits(arity int, args [][]byte) bool {
	return len(args) == arity || arity < 0 && len(args) >= -arity
}

func wrongArity(name string) error {
	return replyError("ERR wrong number of arguments for '" + strings.ToLower(name) + "' command")
}

func (c *conn) dispatch(args [][]byte) {
	cmd, known := lookup(commands, args[0])
	if !known && (is(args[0], "POST") || is(args[0], "Host:")) {
		// A web page can have a browser send commands here, in a request's body.
		c.hangUp(protocolError("this port speaks Redis, not HTTP"))
		return
	}
	slot, err := c.admit(cmd, args)
	switch {
	case err != nil:
		err = c.abortMulti(cmd, err)
	case cmd.controlsTxn:
		err = cmd.run(c, args)
	case c.multi.open:
		err = c.queue(cmd, slot, args)
	case c.inSubscribedMode() && cmd.name == "ping":
		c.runBatch()
		err = c.pingSubscribed(args)
	case cmd.plan != nil:
		start := len(c.batch.ops)
		var r reply
		if r, err = cmd.plan(&c.batch.plan, args); err == nil {
			txn := ops.Txn{Ops: c.batch.ops[start:]}
			c.enqueue(step{txn: txn, slot: slot, reply: r, noRedirect: c.noRedirect(txn.Writes())})
		}
	default:
		c.runBatch()
		err = cmd.run(c, args)
		c.spill()
	}
	if err != nil {
		c.enqueue(step{err: err})
	}
}

// admit makes the checks that come before a command is run or queued.
func (c *conn) admit(cmd *command, args [][]byte) (slot int, err error) {
	switch {
	case cmd == nil:
		return noSlot, replyError("ERR unknown command '" + excerpt(args[0]) + "': raft-host does not support it")
	case !fits(cmd.arity, args):
		return noSlot, wrongArity(cmd.name)
	}
	if err := c.permit(cmd, args); err != nil {
		return noSlot, err
	}
	if c.inSubscribedMode() {
		return noSlot, checkSubscribedMode(cmd.name)
	}
	slot = cmd.keys.slot(args)
	return slot, c.checkSlots(slot)
}

// A subcommand's arity counts both names.
type subcommand struct {
	arity int
	run   runner
}

func subcommands(table map[string]subcommand) runner {
	return func(c *conn, args [][]byte) error {
		sub, known := lookup(table, args[1])
		switch {
		case !known:
			return replyError(fmt.Sprintf("ERR unknown subcommand '%s' of %s: raft-host does not support it", excerpt(args[1]), bytes.ToUpper(args[0])))
		case !fits(sub.arity, args):
			return wrongArity(string(slices.Concat(args[0], []byte("|"), args[1])))
		}
		return sub.run(c, args)
	}
}
