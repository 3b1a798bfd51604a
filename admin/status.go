package admin

import (
	"errors"
	"net/http"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/shard"
)

// HTTPStatus returns the status with which a route should answer the error of a write or
// a read. After 504 the write may have taken effect, and after any other error it has not.
//
//   - 504 for [shard.ErrOutcomeUnknown], whatever its cause;
//   - 400 for [cluster.ErrInvalidName], and 404 for [cluster.ErrNoName];
//   - 409 for a rejection by the state machine;
//   - 413 for [shard.ErrTooLarge];
//   - 500 for [shard.ErrQuery];
//   - 503 for the rest, which are worth another try;
//   - 200 for nil.
func HTTPStatus(err error) int {
	switch {
	case err == nil:
		return http.StatusOK
	case errors.Is(err, shard.ErrOutcomeUnknown):
		return http.StatusGatewayTimeout
	case errors.Is(err, cluster.ErrInvalidName):
		return http.StatusBadRequest
	case errors.Is(err, cluster.ErrNoName):
		return http.StatusNotFound
	case errors.Is(err, shard.ErrRejected):
		return http.StatusConflict
	case errors.Is(err, shard.ErrTooLarge):
		return http.StatusRequestEntityTooLarge
	case errors.Is(err, shard.ErrQuery):
		return http.StatusInternalServerError
	}
	return http.StatusServiceUnavailable
}
