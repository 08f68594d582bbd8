// The API of hone.v1 without a transport: a function for each RPC, chosen by the type of its
// request. The .proto files say what each does.
#pragma once

#include "hone/v1/access_service.pb.h"
#include "hone/v1/blob_service.pb.h"
#include "hone/v1/job_service.pb.h"
#include "hone/v1/worker_service.pb.h"
#include "server/service/authorizer.h"

namespace hone::server {

using google::protobuf::Empty;
// It throws if the message cannot be sent.
template <class Response>
using Send = std::function<void(const Response&)>;

v1::Job answer(const Call& call, const v1::SubmitJobRequest& request);
v1::Job answer(const Call& call, const v1::GetJobRequest& request);
v1::ListJobsResponse answer(const Call& call, const v1::ListJobsRequest& request);
v1::Job answer(const Call& call, const v1::CancelJobRequest& request);
v1::Job answer(const Call& call, const v1::PauseJobRequest& request);
v1::Job answer(const Call& call, const v1::ResumeJobRequest& request);
v1::Job answer(const Call& call, const v1::ShareJobRequest& request);
Empty answer(const Call& call, const v1::DeleteJobRequest& request);
Empty answer(const Call& call, const v1::SubmitScoresRequest& request);
v1::ListCheckpointsResponse answer(const Call& call, const v1::ListCheckpointsRequest& request);
v1::Checkpoint answer(const Call& call, const v1::GetCheckpointRequest& request);
Empty answer(const Call& call, const v1::DeleteCheckpointRequest& request);
v1::ListWorkersResponse answer(const Call& call, const v1::ListWorkersRequest& request);
v1::Worker answer(const Call& call, const v1::DrainWorkerRequest& request);
void answer(const Call& call, const v1::WatchJobRequest& request,
            const Send<v1::WatchJobResponse>& send);
void answer(const Call& call, const v1::WatchRolloutsRequest& request,
            const Send<v1::WatchRolloutsResponse>& send);

v1::AnnounceWorkerResponse answer(const Call& call, const v1::AnnounceWorkerRequest& request);
v1::ClaimJobResponse answer(const Call& call, const v1::ClaimJobRequest& request);
v1::ReportProgressResponse answer(const Call& call, const v1::ReportProgressRequest& request);
v1::RequestScoresResponse answer(const Call& call, const v1::RequestScoresRequest& request);
v1::PullChatsResponse answer(const Call& call, const v1::PullChatsRequest& request);
v1::PushChatsResponse answer(const Call& call, const v1::PushChatsRequest& request);
v1::FinishLeaseResponse answer(const Call& call, const v1::FinishLeaseRequest& request);

v1::Blob answer(const Call& call, const v1::GetBlobRequest& request);
// `receive` returns false at the end of the stream.
v1::Blob answer(const Call& call, const std::function<bool(v1::WriteBlobRequest&)>& receive);
void answer(const Call& call, const v1::ReadBlobRequest& request,
            const Send<v1::ReadBlobResponse>& send);

v1::Token answer(const Call& call, const v1::CreateTokenRequest& request);
v1::ListTokensResponse answer(const Call& call, const v1::ListTokensRequest& request);
v1::Token answer(const Call& call, const v1::RevokeTokenRequest& request);
v1::Token answer(const Call& call, const v1::GetCallerRequest& request);
v1::ListUsersResponse answer(const Call& call, const v1::ListUsersRequest& request);
v1::User answer(const Call& call, const v1::LimitUserRequest& request);

}  // namespace hone::server
