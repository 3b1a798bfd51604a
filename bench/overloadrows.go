package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
)

const (
	smallKeys, largeKeys = 10_000, 64
	// smallDepth is how many small requests a client that pipelines sends together.
	smallDepth = 64
)

// An overloadRow is one kind of request.
type overloadRow struct {
	name string
	// depth is how many requests each call of a sender makes.
	depth int
	// connect opens a connection, which lasts as long as ctx.
	connect func(ctx context.Context, o *overload) (sender, error)
}

// A sender makes the requests that are numbered from n, and waits for their answers.
type sender func(n int) outcomes

var smallValue = payload(16)

func smallKey(n int) []byte  { return fmt.Appendf(nil, "small:%d", n%smallKeys) }
func largeKey(n int) []byte  { return fmt.Appendf(nil, "large:%d", n%largeKeys) }
func tagKey(n, i int) []byte { return fmt.Appendf(nil, "tag:{%d}%d", n%100, i) }

func words(line string, more ...[]byte) (args [][]byte) {
	for word := range strings.FieldsSeq(line) {
		args = append(args, []byte(word))
	}
	return append(args, more...)
}

func txnOf(kind pb.Op_Kind, value []byte, keys ...[]byte) *pb.TxnRequest {
	txn := new(pb.TxnRequest)
	for _, key := range keys {
		txn.Ops = append(txn.Ops, &pb.Op{Kind: kind, Key: key, Value: value})
	}
	return txn
}

func tagKeys(n, count int) (keys [][]byte) {
	for i := range count {
		keys = append(keys, tagKey(n, i))
	}
	return keys
}

func overloadRows(large []byte) []overloadRow {
	last := fmt.Append(nil, len(large)-1)
	call := func(kind pb.Op_Kind, key func(int) []byte, value []byte) func(int) *pb.Call {
		return func(n int) *pb.Call { return &pb.Call{Request: &pb.Call_Txn{Txn: txnOf(kind, value, key(n))}} }
	}
	scan := func(prefix string, limit uint32) *pb.ScanRequest {
		return &pb.ScanRequest{Prefix: []byte(prefix), Limit: limit}
	}
	return []overloadRow{
		redisRow("set-small", smallDepth, func(n int) [][]byte { return words("SET", smallKey(n), smallValue) }),
		redisRow("get-small", smallDepth, func(n int) [][]byte { return words("GET", smallKey(n)) }),
		redisRow("set-large", 1, func(n int) [][]byte { return words("SET", largeKey(n), large) }),
		redisRow("get-large", 1, func(n int) [][]byte { return words("GET", largeKey(n)) }),
		redisRow("setrange-large", 1, func(n int) [][]byte { return words("SETRANGE", largeKey(n), last, []byte("x")) }),
		redisRow("exists-large", smallDepth, func(n int) [][]byte { return words("EXISTS", largeKey(n)) }),
		redisRow("mget", 1, func(n int) [][]byte { return words("MGET", tagKeys(n, 100)...) }),
		redisRow("multi", 1,
			func(int) [][]byte { return words("MULTI") },
			func(n int) [][]byte { return words("SET", tagKey(n, 0), smallValue) },
			func(n int) [][]byte { return words("GET", tagKey(n, 1)) },
			func(int) [][]byte { return words("EXEC") }),
		redisRow("scan", 1, func(n int) [][]byte { return words(fmt.Sprint("SCAN ", n*97%16000, " COUNT 100")) }),
		redisRow("keys", 1, func(int) [][]byte { return words("KEYS small:1*") }),
		redisRow("dbsize", 1, func(int) [][]byte { return words("DBSIZE") }),

		apiRow("put-small", "KVService/Put", func(n int) proto.Message { return &pb.PutRequest{Key: smallKey(n), Value: smallValue} }),
		apiRow("get-small", "KVService/Get", func(n int) proto.Message { return &pb.GetRequest{Key: smallKey(n)} }),
		apiRow("put-large", "KVService/Put", func(n int) proto.Message { return &pb.PutRequest{Key: largeKey(n), Value: large} }),
		apiRow("get-large", "KVService/Get", func(n int) proto.Message { return &pb.GetRequest{Key: largeKey(n)} }),
		apiRow("txn", "KVService/Txn", func(n int) proto.Message { return txnOf(pb.Op_KIND_PUT, smallValue, tagKeys(n, 100)...) }),
		apiRow("scan-small", "KVService/Scan", func(int) proto.Message { return scan("small:", 100) }),
		apiRow("scan-large", "KVService/Scan", func(int) proto.Message { return scan("large:", 2) }),
		apiRow("count", "RangeService/Count", func(int) proto.Message { return &pb.CountRequest{Prefix: []byte("small:")} }),
		apiRow("delete-range", "RangeService/DeleteRange", func(int) proto.Message { return &pb.DeleteRangeRequest{Prefix: []byte("probe:")} }),

		pipelineRow("put-small", smallDepth, call(pb.Op_KIND_PUT, smallKey, smallValue)),
		pipelineRow("get-small", smallDepth, call(pb.Op_KIND_GET, smallKey, nil)),
		pipelineRow("put-large", 1, call(pb.Op_KIND_PUT, largeKey, large)),
		pipelineRow("get-large", 1, call(pb.Op_KIND_GET, largeKey, nil)),
		pipelineRow("scan", 1, func(int) *pb.Call { return &pb.Call{Request: &pb.Call_Scan{Scan: scan("small:", 100)}} }),
	}
}

// probeRow returns small writes through the same front as a row.
func probeRow(row overloadRow) overloadRow {
	key := func(n int) []byte { return fmt.Appendf(nil, "probe:%d", n%64) }
	if strings.HasPrefix(row.name, "redis-") {
		return redisRow("probe", 1, func(n int) [][]byte { return words("INCR", key(n)) })
	}
	return apiRow("probe", "KVService/Increment", func(n int) proto.Message { return &pb.IncrementRequest{Key: key(n)} })
}

// fill writes the keys that the rows read.
func (o *overload) fill(ctx context.Context, large []byte) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for _, part := range []struct {
		keys, depth int
		key         func(int) []byte
		value       []byte
	}{
		{smallKeys, 1000, smallKey, smallValue},
		{100 * 100, 1000, func(n int) []byte { return tagKey(n, n/100) }, smallValue},
		{largeKeys, 1, largeKey, large},
	} {
		send, err := redisRow("fill", part.depth, func(n int) [][]byte { return words("SET", part.key(n), part.value) }).connect(ctx, o)
		if err != nil {
			return err
		}
		for n := 0; n < part.keys; n += part.depth {
			if t := send(n); t.succeeded != uint64(part.depth) {
				return errors.Join(errors.New("filling the store"), t.failure)
			}
		}
	}
	return nil
}
